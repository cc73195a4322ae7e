"""Repairs, and the simplest: removed units' means move into the next biases.

That is the bias propagation of Evci, Le Roux, Castro and Bottou, "Mean
Replacement Pruning" (2018).
"""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from unitprune.backend import optimizer_slots
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.structure import Group, Keep, Structure
from unitprune.methods import masks
from unitprune.methods.repair import biases

Means = Mapping[Group, np.ndarray]


REPAIRS = ("none", "mean", "refit")


def repair_name(value: Any) -> str:
    """One of `REPAIRS`, from its name or from `is_bp`: True is "mean", False "none"."""
    if isinstance(value, str) and value in REPAIRS:
        return value
    if isinstance(value, str) or value not in (True, False):
        raise ValueError(
            f"A repair (`is_bp`) must be True or False, or one of {REPAIRS}, got "
            f"{value!r}."
        )
    return "mean" if value else "none"


class Repair(NamedTuple):
    """For some consumers, a new kernel, and a shift [outputs] of the bias."""

    kernels: Mapping[Node, np.ndarray]
    shifts: Mapping[Node, np.ndarray]


def mean_shifts(
    structure: Structure, means: Means, removals: np.ndarray
) -> dict[Node, np.ndarray]:
    """What each consumer's output must gain, for several cuts at once.

    Args:
        structure: The model's structure.
        means: The mean activations of the groups that are cut, [taps, units].
        removals: For each cut, True for the units it removes, [cuts, unit ids].

    Returns:
        For each consumer, the shift of its bias, [cuts, outputs].
    """
    network = structure.network
    levels: dict[int, np.ndarray] = {}
    for group, mean in means.items():
        for tap, row in zip(structure.taps(group), mean, strict=True):
            levels.setdefault(tap, np.zeros(structure.unit_count))[group.ids] = row
    calls = collections.defaultdict(list)
    for node in structure.consumers_of(means):
        tap = structure.tap(node)
        constants = (removals * levels[tap])[:, structure.units[tap].ids]
        shifts = [
            _shift(structure, node, constants[start : start + network.chunk_size()])
            for start in range(0, len(constants), network.chunk_size())
        ]
        calls[id(structure.linear(node).kernel.variable)].append(
            (node, np.concatenate(shifts))
        )
    # A shared layer has one bias, so its calls get the mean of their shifts.
    return {
        node: np.mean([shift for _, shift in same], axis=0)
        for same in calls.values()
        for node, _ in same
    }


def _shift(structure: Structure, consumer: Node, constants: np.ndarray) -> np.ndarray:
    """The consumer's product of constant activations, averaged over positions."""
    tap, linear = structure.tap(consumer), structure.linear(consumer)
    given = {tap: biases.spread(structure, tap, constants, structure.units[tap].axis)}
    (x,) = structure.network.run(given, consumer.inputs[:1])
    return biases.position_mean(linear.apply(x), linear.axis)


def mean_repair(structure: Structure, means: Means, keep: Keep) -> Repair:
    """The shifts for the live units of these groups that `keep` leaves out."""
    removed = masks.current(structure) & ~keep
    shifts = mean_shifts(structure, means, removed[None])
    return Repair({}, {node: shift[0] for node, shift in shifts.items()})


def in_place(structure: Structure, repair: Repair, keep: Keep) -> None:
    """Makes a repair in the model itself, and in its optimizer's moving averages."""
    model = structure.model
    slots = optimizer_slots.Slots(model.optimizer if model.compiled else None)
    for variable, value in new_values(structure, repair, keep):
        if (average := slots.average(variable)) is not None:
            average.assign_add(value - keras.ops.convert_to_numpy(variable))
        variable.assign(value)


def new_values(
    structure: Structure, repair: Repair, keep: Keep
) -> list[tuple[keras.Variable, np.ndarray]]:
    """The variables that a repair changes, each with its new value."""
    views = ((structure.linear(n).kernel, k) for n, k in repair.kernels.items())
    values = {id(view.variable): view.stored(kernel) for view, kernel in views}
    for node, shift in repair.shifts.items():
        for variable, change in biases.deposits(structure, node, shift[None], keep):
            before = values.get(id(variable), keras.ops.convert_to_numpy(variable))
            values[id(variable)] = before + change.astype(variable.dtype)
    return [(structure.weights[key].variable, value) for key, value in values.items()]
