"""Runs actions on schedule, under `Model.fit` and under our own loop."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from unitprune import analysis, backend
from unitprune.backend import keras_internals
from unitprune.methods import masks
from unitprune.recipes.runtime import state as states
from unitprune.recipes.runtime.action import Action, Context
from unitprune.recipes.runtime.sparsifier import Pruning
from unitprune.training.hooks import Hook, Logs
from unitprune.utils import checks, files, storage

_log = logging.getLogger(__name__)


class ScheduledCallback(Hook):
    """The base of the recipe and sparsity callbacks.

    The schedule goes on from one `fit` to the next, and skips ahead to a later
    `initial_epoch`.

    Attributes:
        steps_done: The training steps so far.
        actions: What it does, once it is set up.
        context: Likewise, its model and log.
    """

    # Whether updates come right after a step, and not just before the next.
    _after_steps = False

    def __init__(self, steps_per_epoch: int | None, strict: bool) -> None:
        super().__init__()
        checks.optional_integers(1, steps_per_epoch=steps_per_epoch)
        self.steps_done = 0
        self.actions: Sequence[Action] = ()
        self.context: Context | None = None
        self._steps_per_epoch, self._strict = steps_per_epoch, strict
        self._optimizer: keras.Optimizer | None = None

    def _bind(self, model: keras.Model) -> tuple[Context, Sequence[Action]]:
        raise NotImplementedError

    @property
    def _epoch_steps(self) -> int | None:
        return self._steps_per_epoch or (self.params or {}).get("steps")

    @backend.library_call()
    def setup(self, model: keras.Model) -> None:
        """Attaches it to a model and, if there is one, its optimizer. `fit` does so."""
        if keras.backend.backend() != "tensorflow":
            raise ValueError(
                "Recipes and sparsity callbacks need KERAS_BACKEND=tensorflow."
            )
        if self.context is None:
            if not model.built:
                raise ValueError(
                    f"Model {model.name!r} is not built, so it has no weights to mask. "
                    "Start it with a `keras.Input`, or call it once."
                )
            self.set_model(model)
            self.context, self.actions = self._bind(model)
            if self._after_steps:
                self._update(0)
        optimizer = model.optimizer if model.compiled else None
        known = self._optimizer is None or self._optimizer is optimizer
        if self.actions and not (known and self.context.model is model):
            raise RuntimeError(
                "This callback already belongs to another optimizer or model. Make a "
                "new one after each `compile`."
            )
        if self.actions and optimizer is not None and self._optimizer is None:
            self._optimizer = optimizer
            if self._prunes:
                masks.guard(optimizer)
                masks.enforce(model, masks.masks(model))
                model.make_train_function(force=True)

    def shrink(self) -> keras.Model:
        """A new, narrower model without the units that `filter` masks hold at zero."""
        return analysis.remove_masked(self.model, self._context().data)

    def state_dict(self) -> states.State:
        """The weights and masks (`model`), `optimizer` and schedule (`sparsity`)."""
        return {**states.of_model(self._context().model), "sparsity": self._schedule()}

    def load_state_dict(self, state: states.State, source: str = "The state") -> None:
        """Takes back what `state_dict` gave, to go on from there."""
        model = self._context().model
        needs_masks = "model" in state and self._strict and self._prunes
        if needs_masks and not states.has_masks(state):
            raise RuntimeError(
                f"{source} has no masks, so training would go on with others than it "
                "had. To start from dense weights, pass "
                "`disable_strict_checkpoint_loading=True`."
            )
        if "sparsity" in state:
            self._check_schedule(state["sparsity"], source)
        states.restore_model(model, state, source)
        if "sparsity" in state:
            self._set_schedule(state["sparsity"])
            _log.info("Restored the sparsity schedule at step %d.", self.steps_done)
        else:
            _log.info("%s has no sparsity schedule, so that stays as it is.", source)
            for action in self.actions:
                if isinstance(action, Pruning):
                    states.restore_masks(action.sparsifier, model, state)
        masks.enforce(model, masks.masks(model))

    def save(self, path: files.PathLike) -> None:
        """Writes `state_dict` to one .npz file, atomically."""
        storage.save_state(path, self.state_dict())

    def load(self, path: files.PathLike, model: keras.Model | None = None) -> int:
        """Restores what `save` wrote. Returns the `initial_epoch` for `fit`.

        Args:
            path: The file.
            model: The compiled model, unless the callback is set up already.
        """
        stored = storage.load_state(path)
        sections = {name: storage.section(stored, name) for name in states.SECTIONS}
        state = {name: arrays for name, arrays in sections.items() if arrays}
        steps = int(state.get("sparsity", {}).get("steps_per_epoch", 0))
        self._steps_per_epoch = self._steps_per_epoch or steps or None
        if model is not None:
            self.setup(model)
        self.load_state_dict(state, str(path))
        return self.steps_done // steps if steps else 0

    def get_state(self) -> dict[str, Any]:
        self._context().log.flush()
        return {"sparsity": storage.state_bytes({"sparsity": self._schedule()})}

    def set_state(self, state: Mapping[str, Any]) -> None:
        stored = storage.load_state(state["sparsity"], "The checkpoint")
        self._set_schedule(storage.section(stored, "sparsity"))

    def on_train_begin(self, logs: Logs = None) -> None:
        self.setup(self.model)
        for action in self.actions:
            action.begin()
        # The weights may have been loaded since the masks were set.
        masks.enforce(self.model, masks.masks(self.model) if self.actions else [])

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        first = epoch * (self._epoch_steps or 0)
        if first > self.steps_done == 0:
            self._skip_to(first)
        self._first_step = self.steps_done

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._update(self.steps_done)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        done = batch + 1
        if self.model.steps_per_execution > 1:  # The last execution may be short.
            done = min(done, self._epoch_steps or done)
        self.steps_done = self.step(done)
        for action in self.actions:
            action.after_step()
        self._update(self.steps_done, only_ends=not self._after_steps)

    def on_train_end(self, logs: Logs = None) -> None:
        given = self._conclude(())
        history = getattr(self.model, "history", None)
        if self._prunes and history is not None:
            # It comes after all other callbacks, which may restore earlier weights.
            def after_all(logs: Logs = None) -> None:
                undo.close()
                self._conclude(given)

            undo = keras_internals.patch(history, on_train_end=after_all)

    @property
    def _prunes(self) -> bool:
        return any(isinstance(action, Pruning) for action in self.actions)

    def _context(self) -> Context:
        if self.context is None:
            raise ValueError(
                "The callback has no model yet. Call `setup(model)` first."
            )
        return self.context

    def _conclude(self, given: Sequence[str]) -> list[str]:
        """Ends the actions, and gives their warnings that are not `given` yet."""
        messages = list(filter(None, (action.conclude() for action in self.actions)))
        self._context().log.flush()
        for message in messages:
            if message not in given:
                warnings.warn(message, stacklevel=2)
        return messages

    def _due(self, step: int) -> list[tuple[int, Action]]:
        """The actions with an update to make, each after the step when it was due."""
        due = []
        for action in self.actions:
            due_step = action.timing.latest(step)
            if due_step is not None and due_step != action.last_due:
                due.append((due_step, action))
        return sorted(due, key=lambda pair: pair[0])

    def _update(self, step: int, only_ends: bool = False) -> None:
        for due_step, action in self._due(step):
            if not only_ends or (action.ends_early and action.timing.is_over(step)):
                action.update(step)
                action.last_due = due_step

    def _skip_to(self, step: int) -> None:
        """Repeats each last update before a step, which finds the masks again."""
        self.steps_done = step
        for due_step, action in self._due(step - 1):
            if isinstance(action, Pruning) or not action.persistent:
                action.update(due_step)
            action.last_due = due_step

    def _schedule(self) -> dict[str, np.ndarray]:
        steps_per_epoch = self._context().steps_per_epoch or self._epoch_steps or 0
        state = {
            "step": np.array(self.steps_done),
            "steps_per_epoch": np.array(steps_per_epoch),
            "done": np.array(
                [-1 if a.last_due is None else a.last_due for a in self.actions]
            ),
        }
        for index, action in enumerate(self.actions):
            state.update({f"{index}/{k}": x for k, x in action.get_state().items()})
        return state

    def _check_schedule(self, state: Mapping[str, np.ndarray], source: str) -> None:
        own, stored = (
            {k: None if k.endswith("starts") else np.shape(x) for k, x in each.items()}
            for each in (self._schedule(), state)
        )
        if own != stored:
            raise ValueError(
                f"{source} is from another recipe, algorithm or model. Make the "
                "callback as it was when the state was saved."
            )

    def _set_schedule(self, state: Mapping[str, np.ndarray]) -> None:
        self.steps_done = int(state["step"])
        for index, action in enumerate(self.actions):
            done = state["done"][index]
            action.last_due = int(done) if action.persistent and done >= 0 else None
            action.set_state(storage.section(state, index))
