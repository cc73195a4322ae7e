"""What an optimizer remembers about each weight, and how that moves to another."""

from collections.abc import Sequence
from typing import Any

import keras

from unitprune.backend import keras_internals


def inner(optimizer: keras.Optimizer) -> keras.Optimizer:
    """The optimizer that makes the updates, inside any loss scaling."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def is_multiple(optimizer: keras.Optimizer) -> bool:
    """Whether it is a `MultiOptimizer`, which shares the weights out to others."""
    return hasattr(inner(optimizer), "optimizers")


def members(optimizer: keras.Optimizer | None) -> list[keras.Optimizer]:
    """The optimizers that hold the slots and settings, inside all wrappers."""
    if optimizer is None:
        return []
    return list(getattr(inner(optimizer), "optimizers", [inner(optimizer)]))


def variables_of(optimizer: keras.Optimizer | None) -> list[keras.Variable]:
    """The weights that an optimizer was built for, in the order of its slots."""
    return keras_internals.optimized_weights(inner(optimizer)) if optimizer else []


class Slots:
    """Finds the slots of a weight: its momentum, its moving average and so on."""

    def __init__(self, optimizer: keras.Optimizer | None) -> None:
        self._slots: dict[int, dict[str, keras.Variable]] = {}
        self._divisors: set[int] = set()
        for member in members(optimizer):
            self._add(member)

    def _add(self, optimizer: keras.Optimizer) -> None:
        weights, own = variables_of(optimizer), set(map(id, optimizer.variables))
        for kind, listed in keras_internals.slot_lists(optimizer).items():
            for weight, slot in zip(weights, listed, strict=True):
                if id(slot) in own:
                    self._slots.setdefault(id(weight), {})[kind] = slot
            # Ftrl divides by these with no epsilon, so a zero there would give NaN.
            if isinstance(optimizer, keras.optimizers.Ftrl) and "accumulators" in kind:
                self._divisors.update(map(id, listed))

    def of(self, weight: keras.Variable) -> dict[str, keras.Variable]:
        """All of a weight's slots, by kind."""
        return self._slots.get(id(weight), {})

    def maskable(self, weight: keras.Variable) -> list[keras.Variable]:
        """The slots that a weight's mask applies to."""
        return [
            slot
            for slot in self.of(weight).values()
            if slot.shape == weight.shape and id(slot) not in self._divisors
        ]

    def average(self, weight: keras.Variable) -> keras.Variable | None:
        """The weight's moving average, under `use_ema`."""
        return next(
            (s for k, s in self.of(weight).items() if "moving_average" in k), None
        )

    def others(self, optimizer: keras.Optimizer) -> list[keras.Variable]:
        """The optimizer's variables that belong to no weight, such as its step."""
        slots = {id(s) for each in self._slots.values() for s in each.values()}
        return [v for v in optimizer.variables if id(v) not in slots]


def is_elementwise(optimizer: keras.Optimizer) -> bool:
    """Whether all that it remembers is scalars, and slots shaped like their weights."""
    slots = Slots(optimizer)
    pairs = ((w, s) for w in variables_of(optimizer) for s in slots.of(w).values())
    return all(slot.shape == weight.shape for weight, slot in pairs) and not any(
        len(variable.shape) for variable in slots.others(optimizer)
    )


def like(old: keras.Optimizer, **changes: Any) -> keras.Optimizer:
    """A new, unbuilt optimizer with the same settings, apart from these."""
    new = type(old).from_config({**old.get_config(), **changes})
    for source, target in zip(members(old), members(new), strict=False):
        keras_internals.copy_decay_exclusions(source, target)
    return new


def carried(old: keras.Optimizer, weights: Sequence[keras.Variable]) -> keras.Optimizer:
    """A new optimizer for more weights, which goes on where a built one is."""
    new = like(old)
    new.build(list(weights))
    before, after = Slots(old), Slots(new)
    for source, target in zip(before.others(old), after.others(new), strict=True):
        target.assign(source)
    for weight in weights:
        if (average := after.average(weight)) is not None:
            average.assign(weight)
        for kind, slot in before.of(weight).items():
            after.of(weight)[kind].assign(slot)
    return new
