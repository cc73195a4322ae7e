"""The simplest repair: removed units' means move into the next biases.

That is the bias propagation of Evci, Le Roux, Castro and Bottou, "Mean
Replacement Pruning" (2018).
"""

import collections
from collections.abc import Mapping

import numpy as np

from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.structure import Group, Keep, Structure
from unitprune.methods import masks
from unitprune.methods.repair import biases
from unitprune.methods.repair.registry import REPAIRS, Repair, RepairMethod
from unitprune.methods.statistics.cache import Statistics

Means = Mapping[Group, np.ndarray]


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
    given = {
        tap: biases.constant_tensor(
            structure, tap, constants, structure.units[tap].axis
        )
    }
    (x,) = structure.network.run(given, consumer.inputs[:1])
    return biases.position_mean(linear.apply(x), linear.axis)


def mean_repair(structure: Structure, means: Means, keep: Keep) -> Repair:
    """The shifts for the live units of these groups that `keep` leaves out."""
    removed = masks.current(structure) & ~keep
    shifts = mean_shifts(structure, means, removed[None])
    return Repair({}, {node: shift[0] for node, shift in shifts.items()})


def _measured_mean_repair(statistics: Statistics, keep: Keep) -> Repair:
    cut = statistics.structure.cut_groups(keep | ~statistics.keep)
    means = {g: statistics.moments[g].mean for g in cut if g in statistics.groups}
    return mean_repair(statistics.structure, means, keep)


REPAIRS["none"] = RepairMethod(lambda *_: Repair({}, {}), changes_kernels=False)
REPAIRS["mean"] = RepairMethod(_measured_mean_repair, changes_kernels=False)
