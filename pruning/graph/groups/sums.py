"""Sums over units that have no weights, such as the dot product of two embeddings.

Scorers, costs and the check of a cut all work on a consumer's kernel. So such a sum
reads each input through an identity matrix, which is no weight of the model. A zero
row in it stands for a removed unit, and no repair can store another change.
"""

import math
from collections.abc import Sequence

import keras
import numpy as np

from unitprune.graph.execution.network import Network
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.facts import Cost, Role, UnitTable
from unitprune.graph.groups.linear import Linear, View

# An identity matrix of this width takes 16 MB. Wider sums are left inexact.
_WIDEST = 2048
_ZERO_AT_ZERO = (
    *("celu", "elu", "gelu", "hard_silu", "hard_tanh", "leaky_relu", "linear", "mish"),
    *("prelu", "relu", "relu6", "selu", "silu", "softsign", "swish", "tanh"),
)


def declare(
    network: Network,
    table: UnitTable,
    node: Node,
    tensors: Sequence[int],
    normalized: bool,
) -> None:
    """Notes in a node's facts that it sums over the units of some tensors."""
    facts = table.facts[node]
    facts.role, facts.sums = Role.OTHER, tuple(tensors)
    for tensor in dict.fromkeys(tensors):
        units, spec = table.units[tensor], network.specs[tensor]
        if units.axis == len(spec.shape) - 1 and len(units.ids) <= _WIDEST:
            identity = np.eye(len(units.ids), dtype="float32")
            kernel = View.of(keras.Variable(identity, trainable=False, name="identity"))
            ids, positions = units.ids, spec.shape[:-1]
            linear = Linear(kernel, None, ids, ids, positions, fit="mean")
            facts.inner.append((tensor, linear))
    # A mask cannot reach the identity, so masked units must arrive as zeros.
    zeroed = [_is_zeroed(network, table, tensor) for tensor in tensors]
    if normalized:
        facts.mixes = not all(zeroed) or len(facts.inner) < len(set(tensors))
    else:
        facts.mixes = not any(zeroed) or not facts.inner
    maker = network.makers[tensors[0]]
    if len(tensors) == 1 and table.facts[maker].multiplies and len(maker.inputs) == 2:
        shape = network.specs[tensors[0]].shape
        if None not in shape:  # With the multiplication, it is a dot product.
            facts.macs = [Cost(math.prod(shape), (table.units[tensors[0]].ids,))]


def _is_zeroed(network: Network, table: UnitTable, tensor: int) -> bool:
    """Whether a masked unit is known to be zero in a tensor."""
    while tensor in table.units:
        maker = network.makers[tensor]
        facts = table.facts[maker]
        if facts.activation not in (None, *_ZERO_AT_ZERO):
            return False
        if facts.norm:
            return facts.norm.gamma is not None
        if facts.made:  # A linear layer, or a table that is looked up.
            return facts.linear is not None or (
                facts.macs is not None and not facts.inner
            )
        if facts.multiplies:
            return any(_is_zeroed(network, table, each) for each in maker.inputs)
        is_activation = facts.role is Role.POINTWISE and facts.activation
        if facts.role is not Role.ROUTING and not is_activation:
            return False
        tensor = maker.inputs[0]
    return False
