"""What follows a linear layer before its output counts: batch norm, a sum, a ReLU."""

import dataclasses
from collections.abc import Collection

from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.flow import Role
from unitprune.graph.groups.structure import Structure

_RECTIFIERS = ("relu", "relu6")


@dataclasses.dataclass(frozen=True)
class Pattern:
    """A linear layer with the steps that can be fitted together with it.

    Attributes:
        node: The layer.
        norm: The batch norm right after it, if any.
        others: The tensors that are then added, such as a shortcut.
        end: The last of those nodes, whose output is the target.
        rectified: Whether a ReLU is all that reads the target.
    """

    node: Node
    norm: Node | None
    others: tuple[int, ...]
    end: Node
    rectified: bool


def find_pattern(
    structure: Structure, node: Node, pending: Collection[Node]
) -> Pattern:
    """The pattern that a linear layer starts, without a sum that awaits `pending`."""
    network, facts = structure.network, structure.facts
    if node.host or facts[node].activation != "linear":
        return Pattern(node, None, (), node, facts[node].activation in _RECTIFIERS)

    norm, others = structure.norm_after(node), tuple[int, ...]()
    end = norm or node
    reader = network.only_reader(end)
    if reader and facts[reader].role is Role.POINTWISE and facts[reader].passes_shift:
        rest = tuple(tensor for tensor in reader.inputs if tensor != end.outputs[0])
        shape = network.specs[end.outputs[0]].shape
        plain = rest and all(network.specs[tensor].shape == shape for tensor in rest)
        if plain and not any(
            n in pending for n in network.needed(network.inputs, rest)
        ):
            end, others = reader, rest
            reader = network.only_reader(end)
    # A linear layer that reads the target may end with a ReLU of its own.
    after = facts[reader] if reader else None
    rectified = bool(
        after and after.role is Role.POINTWISE and after.activation in _RECTIFIERS
    )
    return Pattern(node, norm, others, end, rectified)


def rectified_pooling(structure: Structure, node: Node) -> list[Node]:
    """The ReLU layer, if any, and the max pooling that follow a linear layer.

    A bias and a ReLU keep the order of values, so that pooling may as well come
    first. The list is empty if the layer is not followed by just these.
    """
    network, facts = structure.network, structure.facts
    chain, reader = [node], network.only_reader(node)
    if (
        reader
        and facts[node].activation == "linear"
        and facts[reader].role is Role.POINTWISE
    ):
        chain.append(reader)
        reader = network.only_reader(reader)
    if (
        reader
        and facts[reader].takes_max
        and facts[chain[-1]].activation in _RECTIFIERS
    ):
        units = (structure.units.get(each.outputs[0]) for each in (node, reader))
        return [*chain[1:], reader] if all(units) else []
    return []
