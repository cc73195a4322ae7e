"""Multiply-accumulates and parameters, as functions of the units that stay."""

import math

from unitprune.graph.flow import Role, Weight
from unitprune.graph.network import Node
from unitprune.graph.structure import Group, Keep, Structure


def _size(weight: Weight, keep: Keep) -> int:
    return math.prod(
        size if ids is None else int(keep[ids].sum())
        for size, ids in zip(weight.variable.shape, weight.axes, strict=True)
    )


def node_macs(structure: Structure, node: Node, keep: Keep) -> int | None:
    """The MACs of one call for one example, or None if they are not known."""
    facts, network = structure.facts[node], structure.network
    if facts.linear:
        shape = network.specs[node.outputs[0]].shape
        if None in shape:
            return None
        positions = math.prod(shape) // shape[facts.linear.axis]
        kernel = structure.weights[id(facts.linear.kernel)]
        return positions * _size(kernel, keep) // network.batch_size
    if facts.macs is not None:
        return facts.macs // network.batch_size
    if facts.role is not Role.OPAQUE:
        return 0
    has_matrix = any(len(w.shape) > 1 for w in getattr(node.op, "weights", ()))
    name = type(node.op).__name__.lower()
    multiplies = any(w in name for w in ("attention", "dot", "einsum", "matmul"))
    return None if has_matrix or multiplies else 0


def macs(structure: Structure, keep: Keep) -> int:
    """The MACs of convolutions and matrix products, for one example."""
    return sum(node_macs(structure, n, keep) or 0 for n in structure.network.nodes)


def uncounted(structure: Structure) -> tuple[str, ...]:
    """Layers that may multiply matrices, and that `macs` leaves out."""
    network, keep = structure.network, structure.keep_all()
    unknown = (n for n in network.nodes if node_macs(structure, n, keep) is None)
    return tuple(dict.fromkeys(map(network.name, unknown)))


def params(structure: Structure, keep: Keep) -> int:
    """The number of weights, as `count_params` gives it after a shrink."""
    removed = sum(
        math.prod(weight.variable.shape) - _size(weight, keep)
        for weight in structure.weights.values()
    )
    return structure.network.model.count_params() - removed


def producer_macs(structure: Structure, group: Group) -> int:
    """The MACs that go into making a group's units, with nothing pruned."""
    keep = structure.keep_all()
    return sum(node_macs(structure, n, keep) or 0 for n in structure.producers[group])
