"""Runs an operation that mixes units, such as a layer norm, on the kept ones only."""

import keras
import numpy as np

from unitprune.backend.tensors import Tensor
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.linear import along
from unitprune.graph.groups.structure import Keep, Structure


def kept_part(structure: Structure, keep: Keep, tensor: int, x: Tensor) -> Tensor:
    """A tensor's value without the removed units."""
    units = structure.units.get(tensor)
    if units is None or keep[units.ids].all():
        return x
    return keras.ops.take(x, np.flatnonzero(keep[units.ids]), units.axis)


def kept_mask(structure: Structure, keep: Keep, tensor: int, x: Tensor) -> Tensor:
    """True for a tensor's kept units, shaped to broadcast over its value."""
    units = structure.units[tensor]
    return along(keep[units.ids], units.axis, len(x.shape))


def call_on_kept(
    structure: Structure,
    keep: Keep,
    node: Node,
    xs: list[Tensor],
    kernel: Tensor = None,
) -> Tensor:
    """The node's output at full width, as the narrow model would compute it."""
    network, facts, tensor = structure.network, structure.facts[node], node.outputs[0]
    if facts.reference:
        live = keras.ops.cast(kept_mask(structure, keep, tensor, xs[0]), "float32")
        result = facts.reference(keras.ops.cast(xs[0], "float32"), live)
        result = keras.ops.cast(result, network.specs[tensor].dtype)
        return network.remask(tensor, result, xs[0])
    if linear := facts.linear:
        total = linear.add_bias(linear.apply(xs[0], kernel))
        kept = linear.activation(kept_part(structure, keep, tensor, total))
    else:
        pairs = zip(node.inputs, xs, strict=True)
        (kept,) = node([kept_part(structure, keep, *pair) for pair in pairs])
    if (units := structure.units.get(tensor)) is None:
        return kept
    # Removed units repeat a neighbour. No consumer reads them.
    nearest_kept = np.maximum(np.cumsum(keep[units.ids]) - 1, 0)
    return network.remask(tensor, keras.ops.take(kept, nearest_kept, units.axis), xs[0])
