"""The optimizer, learning rate and loss that an experiment was asked to train with.

Importing this file lets gin name Keras's own, as in `@keras.optimizers.AdamW`.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import gin
import keras

from unitprune.backend import optimizer_slots
from unitprune.backend.tensors import Tensor
from unitprune.methods.task import losses
from unitprune.methods.task.by_output import Compiled
from unitprune.methods.task.description import Task
from unitprune.utils import checks

Schedule = keras.optimizers.schedules.LearningRateSchedule

_NAMED_SCHEDULES = ("constant", "cosine")


def _register(module: Any, name: str, base: type) -> None:
    for member, kind in inspect.getmembers(module, inspect.isclass):
        if issubclass(kind, base) and kind is not base:
            with gin.unlock_config():
                gin.external_configurable(kind, member, name)


_register(keras.optimizers, "keras.optimizers", keras.Optimizer)
_register(keras.optimizers.schedules, "keras.optimizers.schedules", Schedule)
_register(keras.losses, "keras.losses", keras.Loss)


@dataclasses.dataclass(frozen=True)
class Optimization:
    """An experiment's arguments of these names. `train_model` describes them.

    Attributes:
        usual_lr: The rate for SGD, where neither `lr` nor `optimizer` is given.
    """

    optimizer: Any
    lr: Any
    lr_schedule: Any
    momentum: float
    loss: Any
    usual_lr: float

    def __post_init__(self) -> None:
        checks.fractions(momentum=self.momentum)
        if self.lr is not None and not isinstance(self.lr, Schedule):
            checks.non_negative(lr=self.lr)
        self.build(1)
        self.loss_object()

    @property
    def has_schedule(self) -> bool:
        """Whether a schedule was asked for, in any way."""
        return self.lr_schedule is not None or isinstance(self.rate, Schedule)

    @property
    def rate(self) -> Any:
        """The first learning rate, or a schedule that `lr` or the optimizer has."""
        if self.lr is not None:
            return self.lr
        if self.optimizer is None:
            return self.usual_lr
        own = self._given().get_config()["learning_rate"]
        return _restored(own) if isinstance(own, dict) else own

    def build(
        self, steps: int, usual: Callable[[float], Any] = float
    ) -> keras.Optimizer:
        """A new optimizer.

        Args:
            steps: The length of the run.
            usual: From the first rate to the schedule, if none was asked for.
        """
        rate, given = self.rate, self._given()
        if not isinstance(rate, Schedule):
            asked = self._scheduled(float(rate), steps)
            rate = usual(float(rate)) if asked is None else asked
        elif self.lr_schedule is not None:
            raise ValueError(
                "The learning rate is a schedule already. Leave out `lr_schedule`."
            )
        if given.gradient_accumulation_steps:
            raise ValueError(
                "A run counts one update for each batch, so its optimizer cannot have "
                "`gradient_accumulation_steps`. Raise `get_datasets.batch_size`."
            )
        if isinstance(rate, Schedule):
            rate = _stored(rate)
        return optimizer_slots.like(given, learning_rate=rate)

    def _given(self) -> keras.Optimizer:
        if self.optimizer is None:
            return keras.optimizers.SGD(self.usual_lr, float(self.momentum))
        found = _called(
            "optimizer", self.optimizer, keras.optimizers.get, keras.Optimizer
        )
        if not isinstance(found, keras.Optimizer):
            raise ValueError(
                "`optimizer` must be a Keras optimizer, its class or its name, such as "
                f"@keras.optimizers.AdamW. Got {self.optimizer!r}."
            )
        if self.lr is not None and "learning_rate" in _bound(self.optimizer):
            raise ValueError(
                "Both `lr` and the optimizer's `learning_rate` are set. Leave one out."
            )
        return found

    def _scheduled(self, rate: float, steps: int) -> Any:
        """None where no schedule was asked for."""
        asked = self.lr_schedule
        if isinstance(asked, str):
            checks.choice("`lr_schedule`", asked, _NAMED_SCHEDULES)
            return rate if asked == "constant" else cosine(steps, rate)
        if asked is None or isinstance(asked, Schedule):
            return asked
        known = {"initial_learning_rate": rate, "decay_steps": steps}
        if callable(asked):
            wanted = inspect.signature(_original(asked)).parameters.keys() - _bound(
                asked
            )
            asked = functools.partial(
                asked, **{k: known[k] for k in wanted & set(known)}
            )
        found = _called("lr_schedule", asked, str, Schedule)
        if not isinstance(found, Schedule):
            raise ValueError(
                f"`lr_schedule` must be one of {_NAMED_SCHEDULES}, a Keras schedule or "
                f"its class. Got {self.lr_schedule!r}."
            )
        return found

    def loss_object(self) -> Any:
        """The loss as a `keras.Loss` or a function, or None."""
        if self.loss is None or inspect.isfunction(self.loss):
            return self.loss
        found = _called("loss", self.loss, keras.losses.get, keras.Loss)
        if not callable(found):
            raise ValueError(
                f"`loss` must be a Keras loss, its class or its name. Got {found!r}."
            )
        return found

    def settings(self, steps: int) -> dict[str, Any]:
        """What the weights depend on, apart from the loss."""
        found = {"lr": _config(self.rate), "momentum": self.momentum}
        if self.optimizer is not None or self.has_schedule:
            found["optimizer"] = _config(self.build(steps))
        return found


def cosine(steps: int, rate: float) -> Any:
    """The schedule that falls from a rate to zero in so many steps."""
    return keras.optimizers.schedules.CosineDecay(rate, steps)


def _called(
    argument: str, value: Any, by_name: Callable[[str], Any], kind: type
) -> Any:
    """An object from its name, its class, or a function that makes it."""
    try:
        if isinstance(value, str):
            return by_name(value)
        return value() if callable(value) and not isinstance(value, kind) else value
    except (TypeError, ValueError) as error:
        raise ValueError(f"Cannot make `{argument}`: {checks.cause(error)}") from error


def _original(maker: Any) -> Any:
    """The class that gin has wrapped, which still has its own signature."""
    is_wrapped = inspect.isclass(maker) and maker.__name__ == maker.__mro__[1].__name__
    return maker.__mro__[1] if is_wrapped else maker


def _bound(maker: Any) -> set[str]:
    """The arguments that gin binds for a class or a function."""
    try:
        return set(gin.get_bindings(maker, resolve_references=False))
    except (TypeError, ValueError):  # It is not registered with gin.
        return set()


def _stored(schedule: Any) -> dict[str, Any]:
    """A schedule as an optimizer's config has it. It must come back from that."""
    try:
        stored = keras.optimizers.schedules.serialize(schedule)
        _restored(stored)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            f"The schedule {type(schedule).__name__} needs a `get_config`, and "
            f"`@keras.saving.register_keras_serializable()`: {checks.cause(error)}"
        ) from error
    return stored


def _restored(stored: dict[str, Any]) -> Any:
    return keras.optimizers.schedules.deserialize(stored)


def _config(thing: Any) -> Any:
    """A Keras object's class and settings, without the name that Keras numbers."""
    if not hasattr(thing, "get_config"):
        return thing
    settings = {k: v for k, v in thing.get_config().items() if v is not None}
    return {**settings, "name": type(thing).__name__}


def with_loss(task: Task, loss: Any) -> Task:
    """A classifier's task with another loss, for labels that are class numbers.

    Keras's own losses get the labels and the `from_logits` that suit the model.
    """
    if loss is None:
        return task
    (output,) = task.outputs
    from_logits = output.kind.endswith("logits")
    name = getattr(loss, "__name__", type(loss).__name__)
    is_stock = hasattr(keras.losses, name)
    if isinstance(loss, keras.Loss):
        if is_stock and "from_logits" in (config := loss.get_config()):
            loss = loss.from_config({**config, "from_logits": from_logits})
        loss = loss.call
    elif is_stock and "from_logits" in inspect.signature(loss).parameters:
        loss = functools.partial(loss, from_logits=from_logits)

    def example_losses(labels: Tensor, values: Tensor) -> Tensor:
        if losses.is_sparse(labels, values):
            labels = losses.class_numbers(labels, values)
            if is_stock and "sparse" not in name.lower():
                labels = keras.ops.one_hot(labels, values.shape[-1])
        return loss(labels, values)

    width = task.network.specs[output.tensor].shape[-1]
    try:
        example_losses(keras.ops.zeros((2, 1)), keras.ops.ones((2, width)) / width)
    except Exception as error:  # A user's function can raise anything.
        raise ValueError(
            f"The loss {name} fails on class numbers and {width} outputs: "
            f"{checks.cause(error)}"
        ) from error
    return dataclasses.replace(task, compiled=[Compiled(loss=example_losses)])
