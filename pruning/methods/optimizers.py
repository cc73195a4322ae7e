"""What an optimizer remembers about each weight, and how that moves to another."""

from collections.abc import Sequence

import keras


def inner(optimizer: keras.Optimizer) -> keras.Optimizer:
    """The optimizer that makes the updates, inside any loss scaling."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def variables_of(optimizer: keras.Optimizer | None) -> list[keras.Variable]:
    """The weights that an optimizer was built for, in the order of its slots."""
    # Keras has no public name for this list.
    built = optimizer is not None and inner(optimizer).built
    return list(inner(optimizer)._trainable_variables) if built else []


class Slots:
    """Finds the slots of a weight: its momentum, its moving average and so on."""

    def __init__(self, optimizer: keras.Optimizer | None) -> None:
        weights = variables_of(optimizer)
        self._slots: dict[int, dict[str, keras.Variable]] = {id(w): {} for w in weights}
        if not weights:
            return
        own = set(map(id, inner(optimizer).variables))
        for kind, listed in vars(inner(optimizer)).items():
            if (
                isinstance(listed, list)
                and len(listed) == len(weights)
                and kind != "_variables"
            ):
                for weight, slot in zip(weights, listed, strict=True):
                    if id(slot) in own:
                        self._slots[id(weight)][kind] = slot

    def of(self, weight: keras.Variable) -> dict[str, keras.Variable]:
        """All of a weight's slots, by kind."""
        return self._slots.get(id(weight), {})

    def like(self, weight: keras.Variable) -> list[keras.Variable]:
        """The slots that have the weight's shape."""
        return [s for s in self.of(weight).values() if s.shape == weight.shape]

    def average(self, weight: keras.Variable) -> keras.Variable | None:
        """The weight's moving average, under `use_ema`."""
        return next(
            (s for k, s in self.of(weight).items() if "moving_average" in k), None
        )

    def others(self, optimizer: keras.Optimizer) -> list[keras.Variable]:
        """The optimizer's variables that belong to no weight, such as its step."""
        slots = {id(s) for each in self._slots.values() for s in each.values()}
        return [v for v in optimizer.variables if id(v) not in slots]


def like(old: keras.Optimizer) -> keras.Optimizer:
    """A new, unbuilt optimizer with the same settings."""
    new = type(old).from_config(old.get_config())
    for name, value in vars(inner(old)).items():
        if name.startswith("_exclude_from_weight_decay") and "cache" not in name:
            setattr(inner(new), name, value)  # The config leaves these out.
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
