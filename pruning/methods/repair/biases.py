"""Where a shift of a consumer's output can go, in a model that is already built."""

from collections.abc import Iterable, Sequence

import keras
import numpy as np

from unitprune.backend.tensors import Tensor
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.flow import Role
from unitprune.graph.groups.linear import along
from unitprune.graph.groups.structure import Group, Keep, Structure
from unitprune.graph.surgery import shrink
from unitprune.graph.surgery.edits import Edits
from unitprune.inputs.examples import Examples
from unitprune.methods import masks


def constant_tensor(
    structure: Structure, tensor: int, values: np.ndarray, axis: int
) -> Tensor:
    """A batch of tensors that hold `values` [batch, units] at every position."""
    spec = structure.network.specs[tensor]
    x = along(keras.ops.convert_to_tensor(values, spec.dtype), axis, len(spec.shape))
    return keras.ops.broadcast_to(x, (len(values), *spec.shape[1:]))


def position_mean(x: Tensor, axis: int) -> np.ndarray:
    """The mean over positions, [batch, units]."""
    values = np.moveaxis(keras.ops.convert_to_numpy(x), axis, -1)
    return values.reshape(len(values), -1, values.shape[-1]).mean(axis=1, dtype=float)


def _route(structure: Structure, consumer: Node) -> list[Node] | None:
    """The nodes that a shift passes, up to the nearest bias or mean on each path.

    Returns:
        Those nodes in order, without the consumer. None if some path has no
        place for a shift.
    """
    network, facts = structure.network, structure.facts
    if structure.linear(consumer).bias is not None:
        return []
    if consumer.host:
        return None
    reached: set[Node] = set()
    waiting = [consumer]
    while waiting:
        node = waiting.pop()
        linear = facts[node].linear
        passes = (
            facts[node].activation == "linear" if linear else facts[node].passes_shift
        )
        if not passes or node.outputs[0] in network.outputs:
            return None
        for reader in set(network.readers[node.outputs[0]]) - reached:
            reached.add(reader)
            linear = facts[reader].linear
            masked = facts[reader].role is Role.ROUTING and len(reader.inputs) > 1
            if masked or (linear and linear.padded):
                return None
            if facts[reader].offset is None:
                waiting.append(reader)
            elif network.is_shared(reader):
                return None
    return [node for node in network.nodes if node in reached]


def takes_shift(structure: Structure, node: Node) -> bool:
    """Whether a constant can be added to a product, in its own bias or a later one."""
    return _route(structure, node) is not None


def lacking_bias(structure: Structure, groups: Iterable[Group]) -> list[Node]:
    """The groups' consumers that need a bias of their own to take a shift."""
    can_gain_one = (
        n for n in structure.consumers_of(groups) if structure.linear(n).with_bias
    )
    return [node for node in can_gain_one if not takes_shift(structure, node)]


def require_biases(structure: Structure, groups: Iterable[Group]) -> None:
    """Refuses groups whose means would have nowhere to go."""
    if lacking := lacking_bias(structure, groups):
        name = structure.network.name(lacking[0])
        raise ValueError(
            f"A repair needs a bias in {name!r}, or a bias or batch norm on "
            "every path after it, and a built layer cannot gain one. Prune the copy "
            "that `unitprune.add_biases(model)` returns, or pass `is_bp=False`."
        )


def with_biases(
    structure: Structure, among: Iterable[Group], examples: Examples | None
) -> tuple[Structure, tuple[str, ...]]:
    """`add_biases` for some groups: the copy's structure, and the changed layers."""
    lacking = lacking_bias(structure, (g for g in among if not g.locked))
    edits = Edits(structure.keep_all(), lacking)
    copy = shrink.shrink(structure, edits, examples).structure
    masks.apply(copy, masks.current(structure))
    return copy, tuple(dict.fromkeys(map(structure.network.name, lacking)))


def variable_changes(
    structure: Structure, consumer: Node, shift: np.ndarray, keep: Keep
) -> Sequence[tuple[keras.Variable, np.ndarray]]:
    """The changes to variables that add `shift` [1, outputs] to a consumer."""
    facts, linear = structure.facts, structure.linear(consumer)
    if linear.bias is not None:
        calls = structure.network.calls(consumer)
        return [(linear.bias.variable, linear.bias.stored(shift[0] / calls))]
    if consumer.host:
        return []
    tensor = consumer.outputs[0]
    moved = {tensor: constant_tensor(structure, tensor, shift, linear.axis)}
    found = []
    for node in _route(structure, consumer) or ():
        xs = [moved[tensor] for tensor in node.inputs if tensor in moved]
        later = facts[node].linear
        if later:
            # Units that go in this same cut are replaced whole, shift and all.
            live = keep[later.inputs].astype(later.kernel.dtype)
            x = later.apply(xs[0], later.kernel.value * live[:, None])
        elif facts[node].role is Role.ROUTING:
            (x,) = node(xs)
        else:
            x = sum(xs)
        offset = facts[node].offset
        if offset is None:
            shape = structure.network.specs[node.outputs[0]].shape[1:]
            moved[node.outputs[0]] = keras.ops.broadcast_to(x, (1, *shape))
        else:
            change = offset.sign * position_mean(x, offset.axis)[0]
            found.append((offset.variable, change))
    return found
