"""Multiply-accumulates and parameters, as functions of the units that stay."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.facts import Cost, Role
from unitprune.graph.groups.linear import Ids
from unitprune.graph.groups.structure import Group, Keep, Structure


def size(structure: Structure, variable: Any, keep: Keep) -> int:
    """The number of a variable's weights that stay."""
    return math.prod(structure.kept_shape(variable, keep))


def node_macs(structure: Structure, node: Node, keep: Keep) -> int | None:
    """The MACs of one call for one example, or None if they are not known."""
    costs = structure.costs[node]
    if costs is None:
        return None
    return sum(_kept(cost, keep) for cost in costs) // structure.network.batch_size


def _kept(cost: Cost, keep: Keep) -> int:
    kept = math.prod(int(np.count_nonzero(keep[ids])) for ids in cost.factors)
    return cost.whole * kept // math.prod(map(len, cost.factors))


def macs(structure: Structure, keep: Keep) -> int:
    """The MACs of convolutions and matrix products, for one example."""
    return sum(node_macs(structure, n, keep) or 0 for n in structure.network.nodes)


def uncounted(structure: Structure) -> tuple[str, ...]:
    """Layers whose MACs cannot be known, and that `macs` leaves out.

    They run code outside the backend's graph, or cannot run on a probe.
    """
    unknown = (node for node, costs in structure.costs.items() if costs is None)
    return tuple(dict.fromkeys(map(structure.network.name, unknown)))


@dataclasses.dataclass(frozen=True)
class WholeLayer:
    """A layer that no cut can make cheaper, since its inside is not followed.

    Attributes:
        name: Its name.
        kind: The name of its class.
        reason: Why, as the rest of a sentence that starts with the layer.
        macs: Its MACs for one example, over all its calls.
        params: The number of its weights.
    """

    name: str
    kind: str
    reason: str
    macs: int
    params: int

    def __str__(self) -> str:
        return f"{self.name!r} ({self.kind}) stays whole: it {self.reason}."


def whole_layers(structure: Structure) -> tuple[WholeLayer, ...]:
    """The layers that could not be opened, and those with MACs that no rule follows."""
    network, keep = structure.network, structure.keep_all()
    calls: dict[int, list[Node]] = {}
    for node in network.nodes:
        if structure.facts[node].role is Role.OPAQUE:
            calls.setdefault(id(node.op), []).append(node)
    found = []
    for key, nodes in calls.items():
        first = nodes[0]
        total = sum(node_macs(structure, node, keep) or 0 for node in nodes)
        weights = sum(math.prod(w.shape) for w in getattr(first.op, "weights", ()))
        reason = network.reasons.get(key, structure.facts[first].obstacle)
        if total or key in network.reasons:
            kind = type(first.op).__name__
            found.append(WholeLayer(network.name(first), kind, reason, total, weights))
    return tuple(found)


def params(structure: Structure, keep: Keep) -> int:
    """The number of weights, as `count_params` gives it after a shrink."""
    removed = sum(
        math.prod(weight.variable.shape) - size(structure, weight.variable, keep)
        for weight in structure.weights.values()
    )
    return structure.model.count_params() - removed


def producer_macs(structure: Structure, group: Group) -> int:
    """The MACs that go into making a group's units, with nothing pruned."""
    keep = structure.keep_all()
    return sum(node_macs(structure, n, keep) or 0 for n in structure.producers[group])


def _owners(structure: Structure, groups: Sequence[Group]) -> np.ndarray:
    """For each unit, the index of its group. Past the last, if it is in none."""
    owner = np.full(structure.unit_count, len(groups))
    for index, group in enumerate(groups):
        owner[group.ids] = index
    return owner


def by_group(structure: Structure) -> dict[str, tuple[int, int]]:
    """For each group by name, the MACs and the parameters that shrink with it."""
    owner = _owners(structure, structure.groups)
    totals = np.zeros((len(structure.groups) + 1, 2))
    for column, measure in enumerate(("macs", "params")):
        for _, _, cost, factors in parts(structure, measure):
            remaining: dict[int, float] = {}
            for ids in factors:
                for index, count in zip(
                    *np.unique(owner[ids], return_counts=True), strict=True
                ):
                    remaining[index] = remaining.get(index, 1) * (1 - count / len(ids))
            for index, share in remaining.items():
                totals[index, column] += cost * (1 - share)
    return {
        g.name: (round(x), round(y))
        for g, (x, y) in zip(structure.groups, totals, strict=False)
    }


class Part(NamedTuple):
    """A part of a model's MACs for one example, or of its parameters.

    Attributes:
        node: The call that it belongs to.
        variable: For parameters, the `id` of their variable.
        size: How many they are.
        factors: The runs of units that it is proportional to.
    """

    node: Node
    variable: int | None
    size: float
    factors: Sequence[Ids]


def parts(structure: Structure, measure: str) -> Iterator[Part]:
    """The parts of "macs" or of "params"."""
    network = structure.network
    if measure == "macs":
        for node, counts in structure.costs.items():
            for whole, factors in counts or ():
                yield Part(node, None, whole / network.batch_size, factors)
        return
    # A wrapper's pieces list the weights of the layer inside it, which is their holder.
    holders = {
        id(variable): (node, variable)
        for node in sorted(network.nodes, key=lambda node: node.op is node.layer)
        for variable in getattr(node.layer, "weights", ())
    }
    for key, (node, variable) in holders.items():
        axes = structure.weights[key].axes if key in structure.weights else ()
        runs = [ids for ids in axes if ids is not None]
        yield Part(node, key, math.prod(variable.shape), runs)
