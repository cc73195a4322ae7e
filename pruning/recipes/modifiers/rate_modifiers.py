"""The modifiers that set the learning rate and the weight decay."""

import math
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

import keras
import pydantic

from unitprune import backend
from unitprune.backend import optimizer_slots
from unitprune.recipes.modifiers.base import (
    Epoch,
    LowerCase,
    Modifier,
    Number,
    Positive,
    Share,
)
from unitprune.recipes.runtime import schedules
from unitprune.recipes.runtime.action import Action, Context
from unitprune.recipes.runtime.schedules import SLACK, Gradual
from unitprune.utils import checks

Rate = Annotated[Number, pydantic.Field(gt=0, le=1)]


def _one_group(groups: list[int] | None) -> list[int] | None:
    if set(groups or ()) - {0}:
        raise ValueError("a Keras optimizer has one group of parameters, number 0")
    return groups


Groups = Annotated[list[int] | None, pydantic.AfterValidator(_one_group)]
_KWARGS = {
    "StepLR": ("step_size", "gamma"),
    "ExponentialLR": ("gamma",),
    "MultiStepLR": ("milestones", "gamma"),
    "CosineAnnealingWarmRestarts": ("lr_min", "cycle_epochs"),
}


class _Rate(Modifier):
    def learning_rate_at(self, epoch: float, steps_per_epoch: int = 1) -> float:
        """The rate that an update at this epoch sets."""
        raise NotImplementedError

    def bind(self, context: Context) -> Action:
        rates = [each.learning_rate for each in _optimizers(context.model)]
        if not all(isinstance(rate, keras.Variable) for rate in rates):
            with self.locating_errors():
                raise ValueError(
                    "the optimizer has a learning-rate schedule of its own. Compile "
                    "the model with a plain number as the rate."
                )

        def value(step: int) -> float:
            return self.learning_rate_at(
                context.epoch(step), context.steps_per_epoch or 1
            )

        def assign(new: float) -> None:
            for optimizer in _optimizers(context.model):
                optimizer.learning_rate = new

        return _setter(self, context, "LearningRate", value, assign)


def _optimizers(model: keras.Model) -> list[keras.Optimizer]:
    """The optimizers that update a model. A `MultiOptimizer` is built first."""
    if optimizer_slots.is_multiple(model.optimizer) and not model.optimizer.built:
        with backend.scope(model):
            model.optimizer.build(model.trainable_weights)
    return optimizer_slots.members(model.optimizer)


def _setter(
    modifier: Modifier,
    context: Context,
    tag: str,
    value: Callable[[int], float],
    assign: Callable[[float], None],
) -> Action:
    """Assigns a value at each update, and logs it when it changes or if asked to."""
    always_logs = getattr(modifier, "constant_logging", False)
    previous: float | None = None

    def update(step: int) -> None:
        nonlocal previous
        new = value(step)
        if previous is None or not modifier.acts_once:
            assign(new)
        if always_logs or new != previous:
            context.log.write(step, {tag: new})
        previous = new

    every = None if modifier.acts_once and not always_logs else -1
    return Action(modifier._timing(context, every), update)


class SetLearningRateModifier(_Rate):
    """Sets the learning rate once."""

    acts_once: ClassVar[bool] = True
    learning_rate: Rate
    param_groups: Groups = None
    constant_logging: bool = False

    def learning_rate_at(self, epoch: float, steps_per_epoch: int = 1) -> float:
        return self.learning_rate


class LearningRateModifier(_Rate):
    """Follows one of PyTorch's named schedules, from `init_lr`."""

    lr_class: str
    lr_kwargs: dict[str, Any]
    init_lr: Rate
    start_epoch: Epoch
    update_frequency: Epoch = -1.0
    constant_logging: bool = False

    @pydantic.model_validator(mode="before")
    @classmethod
    def _as_step_rate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        names = {name.lower(): name for name in _KWARGS}
        given, kwargs = fields.get("lr_class"), fields.get("lr_kwargs")
        name = names.get(str(given).lower())
        if name == "ExponentialLR" and isinstance(kwargs, dict):
            return {
                **fields,
                "lr_class": "StepLR",
                "lr_kwargs": {**kwargs, "step_size": 1},
            }
        return {**fields, "lr_class": name} if name else fields

    @pydantic.model_validator(mode="after")
    def _check_kwargs(self) -> Self:
        checks.choice("lr_class", self.lr_class, _KWARGS)
        wanted, kwargs = _KWARGS[self.lr_class], self.lr_kwargs
        if set(kwargs) != set(wanted):
            raise ValueError(
                f"`lr_kwargs` of {self.lr_class} must have {' and '.join(wanted)}, "
                f"got {list(kwargs)}"
            )
        for name, value in kwargs.items():
            if name != "milestones":
                checks.non_negative(**{name: value})
                if not value and name in ("step_size", "cycle_epochs"):
                    raise ValueError(f"`{name}` must be more than 0")
        end = math.inf if self.end_epoch < 0 else self.end_epoch
        milestones = kwargs.get("milestones", [])
        if not isinstance(milestones, list | tuple) or not all(
            checks.is_number(x) and self.start_epoch < x < end for x in milestones
        ):
            raise ValueError(
                "`milestones` must be a list of epochs strictly between `start_epoch` "
                f"and `end_epoch`, got {milestones!r}"
            )
        return self

    def learning_rate_at(self, epoch: float, steps_per_epoch: int = 1) -> float:
        if self.end_epoch >= 0:
            epoch = min(epoch, self.end_epoch)
        kwargs, time = self.lr_kwargs, max(0, epoch - self.start)
        if self.lr_class == "StepLR":
            drops = math.floor(time / kwargs["step_size"] + SLACK)
        elif self.lr_class == "MultiStepLR":
            drops = sum(epoch + SLACK >= x for x in kwargs["milestones"])
        else:
            cycle = kwargs["cycle_epochs"]
            within = time - math.floor(time / cycle + SLACK) * cycle
            return Gradual(self.init_lr, kwargs["lr_min"], 0, cycle, "cosine")(within)
        return self.init_lr * kwargs["gamma"] ** drops

    def _shifted_fields(self, epochs: float) -> dict[str, Any]:
        kwargs = self._with_milestones(lambda old: [x + epochs for x in old])
        return {**super()._shifted_fields(epochs), "lr_kwargs": kwargs}

    def closed(self, epoch: float) -> Self:
        if self.end_epoch >= 0:
            return self
        kwargs = self._with_milestones(lambda old: [x for x in old if x < epoch])
        return self.changed(end_epoch=epoch, lr_kwargs=kwargs)

    def _with_milestones(self, change: Callable[[Any], Any]) -> dict[str, Any]:
        return {
            k: change(v) if k == "milestones" else v for k, v in self.lr_kwargs.items()
        }


class LearningRateFunctionModifier(_Rate):
    """Moves the rate from `init_lr` to `final_lr`, once or in cycles."""

    lr_func: Annotated[Literal["linear", "cosine", "cyclic_linear"], LowerCase]
    init_lr: Share
    final_lr: Share
    start_epoch: Epoch
    end_epoch: Epoch
    cycle_epochs: Positive = 1.0
    param_groups: Groups = None
    update_frequency: Epoch = -1.0

    @pydantic.model_validator(mode="after")
    def _check_span(self) -> Self:
        if self.end_epoch <= self.start:
            raise ValueError("`end_epoch` must be after `start_epoch`")
        return self

    def learning_rate_at(self, epoch: float, steps_per_epoch: int = 1) -> float:
        ends = self.init_lr, self.final_lr
        if self.lr_func != "cyclic_linear":
            return Gradual(*ends, self.start, self.end_epoch, self.lr_func)(epoch)
        span = schedules.Timing.in_epochs(
            self.start, self.cycle_epochs, self.end_epoch, steps_per_epoch
        )
        step = max(0, round(epoch * steps_per_epoch) - span.start)
        total = max(1, (span.end or 0) - span.start)
        return Gradual(*ends, 0, 1, "linear")(
            schedules.sawtooth(step, span.every or 1, total)
        )


class SetWeightDecayModifier(Modifier):
    """Sets the weight decay once, to the effect that it has in PyTorch."""

    acts_once: ClassVar[bool] = True
    weight_decay: Annotated[Number, pydantic.Field(ge=0)]
    param_groups: Groups = None
    constant_logging: bool = False

    def bind(self, context: Context) -> Action:
        with self.locating_errors("weight_decay"):
            for optimizer in _optimizers(context.model):
                _decay_settings(optimizer, self.weight_decay)

        def assign(new: float) -> None:
            for optimizer in _optimizers(context.model):
                for name, value in _decay_settings(optimizer, new).items():
                    if (getattr(optimizer, name) or 0) != value:
                        setattr(optimizer, name, value)
                        # The traced step holds the old number.
                        context.model.make_train_function(force=True)

        return _setter(
            self, context, "WeightDecay", lambda _: self.weight_decay, assign
        )


def _decay_settings(optimizer: keras.Optimizer, decay: float) -> dict[str, float]:
    """The attributes that make a Keras optimizer decay as a recipe means it to.

    PyTorch's SGD adds the decay to the gradient, so momentum m applies it
    1 / (1 - m) times over. Keras takes it from the weights, once.
    """
    if isinstance(optimizer, keras.optimizers.SGD) and decay:
        if optimizer.momentum >= 1:
            raise ValueError("weight decay needs an SGD `momentum` below 1.")
        decay /= 1 - optimizer.momentum
    # Muon has a second setting, for the weights that it updates as AdamW does.
    names = ("weight_decay", "adam_weight_decay")
    return {name: decay for name in names if hasattr(optimizer, name)}
