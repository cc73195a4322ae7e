"""Sparse training with no recipe: two algorithms, their callback, and its log."""

import dataclasses
import math
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from unitprune.recipes.runtime import selectors, targets
from unitprune.recipes.runtime.action import Action, Context
from unitprune.recipes.runtime.callback import ScheduledCallback
from unitprune.recipes.runtime.logs import Log
from unitprune.recipes.runtime.patterns import Pattern
from unitprune.recipes.runtime.schedules import Gradual, Timing
from unitprune.recipes.runtime.sparsifier import Pruning, Sparsifier
from unitprune.training.hooks import Logs
from unitprune.utils import checks, files

_INIT_METHODS = ("random", "topk", "from_zeros")
_SKIPPED = ("embedding", "norm", "lm_head", "pe_helper")
_UPDATE_KEYS = ("freq", "start", "stop")
Filter = Callable[[str, keras.Variable], bool] | str | Sequence[str]


def default_filter(name: str, variable: keras.Variable) -> bool:
    """Takes matrices, but not those of embeddings, norms and language-model heads."""
    return len(variable.shape) > 1 and not any(
        word in name.lower() for word in _SKIPPED
    )


@dataclasses.dataclass(frozen=True)
class Static:
    """One mask, which never changes.

    Attributes:
        sparsity: The share of each tensor's weights that is masked, in [0, 1).
        init_method: "random", "topk" (the largest weights stay) or "from_zeros"
            (the weights that are not zero stay).
        param_filter: A function of a weight's name and variable, or selectors as
            in a recipe's `params`.
        seed: For "random".
    """

    sparsity: Any
    init_method: str = "random"
    param_filter: Filter = default_filter
    seed: int = 8

    def __post_init__(self) -> None:
        self.level(0)
        checks.seed(self.seed)
        checks.choice("init_method", self.init_method, _INIT_METHODS)

    def level(self, step: int) -> float:
        """The target sparsity after so many steps."""
        varies = self._timing.every and callable(self.sparsity)
        level = self.sparsity(step) if varies else self.sparsity
        checks.fractions(sparsity=level)
        return float(level)

    @property
    def _timing(self) -> Timing:
        return Timing()

    def bind(self, context: Context) -> Pruning:
        """Its action on one model, which sets the first mask now."""
        if callable(self.param_filter):
            chosen = [
                p for p in context.parameters if self.param_filter(p.name, p.variable)
            ]
        else:
            chosen = selectors.select(context.parameters, self.param_filter)
        if not chosen:
            raise ValueError(
                f"`param_filter` selects none of the weights of {context.model.name!r}."
            )
        final = self.sparsity.final if isinstance(self.sparsity, Gradual) else math.nan
        found = targets.ungrouped_targets(
            dict.fromkeys(chosen, final), Pattern("unstructured")
        )
        sparsifier = Sparsifier(context, found)

        def update(step: int) -> None:
            if step and self._timing.every:
                sparsifier.prune([self.level(step)] * len(found))

        self._initialise(sparsifier)
        return Pruning(type(self).__name__, sparsifier, self._timing, update)

    def _initialise(self, sparsifier: Sparsifier) -> None:
        rng = np.random.default_rng(self.seed)
        level, found = self.level(0), sparsifier.targets
        if self.init_method == "topk":
            sparsifier.prune([level] * len(found))
        elif self.init_method == "from_zeros":
            sparsifier.assign(sparsifier.zeros())
        else:
            sparsifier.assign(
                [t.pattern.choose(rng.random(len(t.masked)), level) for t in found]
            )


@dataclasses.dataclass(frozen=True)
class GMP(Static):
    """Gradual magnitude pruning (Zhu and Gupta 2017).

    Attributes:
        sparsity: A `Gradual` in steps, or any function of the step, or a constant.
        update: When masks change, in steps: `freq`, `start` and `stop`. By default
            after every step.
    """

    update: Mapping[str, int | None] | None = None

    def __post_init__(self) -> None:
        update = dict(self.update or {})
        for key in update:
            checks.choice("key of `update`", key, _UPDATE_KEYS)
        checks.optional_integers(1, freq=update.get("freq"))
        checks.optional_integers(0, start=update.get("start"))
        checks.optional_integers(update.get("start") or 0, stop=update.get("stop"))
        if isinstance(self.sparsity, Gradual):
            checks.fractions(final=self.sparsity.final)
        super().__post_init__()

    @property
    def _timing(self) -> Timing:
        update = self.update or {}
        return Timing(
            update.get("start") or 0, update.get("freq") or 1, update.get("stop")
        )


# How `LogSparsity` finds the callback that masks a model.
_CALLBACKS: "weakref.WeakValueDictionary[int, SparsityCallback]" = (
    weakref.WeakValueDictionary()
)


class SparsityCallback(ScheduledCallback):
    """Keeps a model sparse while it trains.

    Args:
        sparsity: An algorithm, or a list of them for different weights, or a
            function that returns either. With None the callback does nothing.
        disable_strict_checkpoint_loading: Whether a state with no masks may load.

    Attributes:
        algorithms: The algorithms, once it is set up. Each has one of `actions`.
    """

    _after_steps = True

    def __init__(
        self, sparsity: Any = None, disable_strict_checkpoint_loading: bool = False
    ) -> None:
        super().__init__(None, not disable_strict_checkpoint_loading)
        self._sparsity = sparsity
        self.algorithms = [] if callable(sparsity) else _algorithms(sparsity)

    def _bind(self, model: keras.Model) -> tuple[Context, Sequence[Action]]:
        if callable(self._sparsity):
            self.algorithms = _algorithms(self._sparsity())
        context = Context(model, None, Log(None))
        _CALLBACKS[id(model)] = self
        return context, [each.bind(context) for each in self.algorithms]

    def levels(self) -> dict[str, float]:
        """The target and actual sparsities now, by the tags of `LogSparsity`."""
        values = {}
        for algorithm, action in zip(self.algorithms, self.actions, strict=True):
            level = algorithm.level(self.steps_done)
            found = action.sparsifier.targets if isinstance(action, Pruning) else ()
            actual = {
                t.parameters[0].name: int(np.count_nonzero(t.masked)) / len(t.masked)
                for t in found
            }
            prefix = os.path.commonprefix(list(actual))  # noqa: RUF071 (not paths)
            if not isinstance(algorithm, GMP) and len(self.algorithms) == 1:
                prefix, actual = "", {"*": level}
            values[f"sparsity/{prefix}*/target"] = level
            values.update(
                {f"sparsity/{name}/actual": float(x) for name, x in actual.items()}
            )
        return values


def _algorithms(given: Any) -> list[Static]:
    if given is None:
        return []
    listed = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(each, Static) for each in listed):
        raise ValueError(
            "`sparsity` must be an algorithm such as `Static(0.5)` or `GMP(Gradual(0, "
            f"0.9, 0, 1000))`, a list of them, or None. Got {given!r}."
        )
    return listed


class LogSparsity(keras.callbacks.Callback):
    """Logs a `SparsityCallback`'s target and actual sparsities after every step.

    Args:
        log_dir: The folder for TensorBoard's files and `sparsification.log`.
    """

    def __init__(self, log_dir: files.PathLike = "sparse_logs") -> None:
        super().__init__()
        self._log = Log(log_dir)

    def _source(self) -> SparsityCallback:
        found = _CALLBACKS.get(id(self.model))
        if found is None or found.model is not self.model or not found.algorithms:
            raise ValueError(
                "`LogSparsity` needs a `SparsityCallback` with an algorithm among the "
                "callbacks."
            )
        return found

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._source()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        source = self._source()
        source.on_train_batch_end(batch)  # It may come later in the list.
        self._log.write(source.steps_done, source.levels())

    def on_train_end(self, logs: Logs = None) -> None:
        self._log.flush()
