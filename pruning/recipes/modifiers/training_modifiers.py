"""The modifiers for a run's length, its trainable weights and its loss."""

import warnings
from typing import Any

import keras

from unitprune import backend
from unitprune.backend import optimizer_slots, sublayers
from unitprune.recipes.modifiers.base import Epoch, Modifier, Params, Positive, Share
from unitprune.recipes.runtime import selectors
from unitprune.recipes.runtime.action import Action, Context
from unitprune.recipes.runtime.schedules import Timing
from unitprune.training.distillation import Distillation


class EpochRangeModifier(Modifier):
    """Only sets the run's length."""

    start_epoch: Epoch
    end_epoch: Epoch


class TrainableParamsModifier(Modifier):
    """Freezes or unfreezes parameters at its start, and restores them at its end."""

    params: Params
    trainable: bool
    params_strict: bool = True

    def bind(self, context: Context) -> Action:
        model, timing = context.model, self._timing(context, None)
        with self.locating_errors("params"):
            chosen = selectors.select(
                context.parameters, self.params, self.params_strict
            )
        if optimizer_slots.is_multiple(model.optimizer):
            with self.locating_errors():
                raise ValueError(
                    "a `MultiOptimizer` cannot change which weights it trains. Compile "
                    "with one optimizer, or set `trainable` yourself before `compile`."
                )
        variables = [p.variable for p in chosen if "float" in p.variable.dtype]
        _train_later(model, variables if self.trainable else [])
        before: list[bool] = []

        def update(step: int) -> None:
            if timing.is_over(step):
                flags = before
            else:
                before[:] = [variable.trainable for variable in variables]
                flags = [self.trainable] * len(variables)
            for variable, flag in zip(variables, flags, strict=False):
                variable.trainable = flag
            # The traced step holds the old list of weights.
            model.make_train_function(force=True)

        return Action(timing, update, ends_early=True)


def _train_later(model: keras.Model, variables: list[keras.Variable]) -> None:
    """Readies a model and its optimizer for other trainable weights than today's."""
    if variables and not model.trainable:
        # A frozen model hides all its weights, and its flag sets those in it too.
        inside = [
            *(layer for path, layer in sublayers.walk(model) if path),
            *model.weights,
        ]
        flags = [each.trainable for each in inside]
        model.trainable = True
        for each, flag in zip(inside, flags, strict=True):
            each.trainable = flag
    known = optimizer_slots.variables_of(model.optimizer)
    needed = {id(v) for v in (*known, *model.trainable_weights, *variables)}
    weights = [weight for weight in model.weights if id(weight) in needed]
    with backend.scope(model):
        if not known:
            model.optimizer.build(weights)
        elif len(weights) > len(known):
            model.optimizer = optimizer_slots.carried(model.optimizer, weights)
    model.make_train_function(force=True)
    optimizer = optimizer_slots.inner(model.optimizer)
    if optimizer.use_ema:
        # `fit` would pair the averages with the weights that are trainable at its end.
        finalize = type(optimizer).finalize_variable_values
        optimizer.finalize_variable_values = lambda _: finalize(
            optimizer, optimizer_slots.variables_of(optimizer)
        )


class DistillationModifier(Modifier):
    """Mixes the divergence from a teacher into the loss (Hinton et al. 2015)."""

    hardness: Share = 0.5
    temperature: Positive = 2.0
    distill_output_keys: list[Any] | None = None
    update_frequency: Epoch = -1.0

    def bind(self, context: Context) -> Action | None:
        if context.teacher is None:
            warnings.warn(
                f"{self.title()} does nothing, because no `teacher` is given.",
                stacklevel=2,
            )
            return None
        with self.locating_errors("distill_output_keys"):
            distillation = Distillation(
                context.model,
                context.teacher,
                self.hardness,
                self.temperature,
                self.distill_output_keys,
            )
        return _Distilling(self.title(), distillation, self._timing(context, None))


class _Distilling(Action):
    """Changes the model's loss while it is due, and only during a `fit`."""

    def __init__(self, title: str, distillation: Distillation, timing: Timing) -> None:
        super().__init__(
            timing, lambda step: distillation.enable(not timing.is_over(step))
        )
        self._title, self._distillation = title, distillation

    def begin(self) -> None:
        self.last_due = None

    def after_step(self) -> None:
        if self._distillation.is_ignored:
            raise ValueError(
                f"{self._title} cannot take effect, because the model's `train_step` "
                "does not call `self.compute_loss`. Make it do so."
            )

    def conclude(self) -> None:
        self._distillation.enable(False)
