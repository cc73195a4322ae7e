"""Mean repair: what removed units gave on average moves into the next biases.

This is the bias propagation of Evci, Le Roux, Castro and Bottou, "Mean
Replacement Pruning" (2018).
"""

import collections
from collections.abc import Iterable, Mapping, Sequence

import keras
import numpy as np

from unitprune.graph.backend import Tensor
from unitprune.graph.flow import Role, along
from unitprune.graph.network import Node
from unitprune.graph.structure import Group, Keep, Structure
from unitprune.methods import masks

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
        calls[id(node.op)].append((node, np.concatenate(shifts)))
    # A shared layer has one bias, so its calls get the mean of their shifts.
    return {
        node: np.mean([shift for _, shift in same], axis=0)
        for same in calls.values()
        for node, _ in same
    }


def _shift(structure: Structure, consumer: Node, constants: np.ndarray) -> np.ndarray:
    """The consumer's product of constant activations, averaged over positions."""
    tap, linear = structure.tap(consumer), structure.linear(consumer)
    given = {tap: _spread(structure, tap, constants, structure.units[tap].axis)}
    (x,) = structure.network.run(given, consumer.inputs[:1])
    return _position_mean(linear.apply(x), linear.axis)


def _spread(structure: Structure, tensor: int, values: np.ndarray, axis: int) -> Tensor:
    """A batch of tensors that hold `values` [batch, units] at every position."""
    spec = structure.network.specs[tensor]
    x = along(keras.ops.convert_to_tensor(values, spec.dtype), axis, len(spec.shape))
    return keras.ops.broadcast_to(x, (len(values), *spec.shape[1:]))


def _position_mean(x: Tensor, axis: int) -> np.ndarray:
    values = np.moveaxis(keras.ops.convert_to_numpy(x), axis, -1)
    return values.reshape(len(values), -1, values.shape[-1]).mean(axis=1, dtype=float)


def _route(structure: Structure, consumer: Node) -> list[Node] | None:
    """The nodes that a shift passes, up to the nearest bias or mean on each path.

    Returns:
        Those nodes in order, without the consumer. None if some path has no
        place for a shift.
    """
    network, facts = structure.network, structure.facts
    if facts[consumer].offset is not None:
        return []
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


def lacking_bias(structure: Structure, groups: Iterable[Group]) -> list[Node]:
    """The groups' consumers that need a bias of their own to take a shift."""
    return [n for n in structure.consumers_of(groups) if _route(structure, n) is None]


def require_biases(structure: Structure, groups: Iterable[Group]) -> None:
    """Refuses groups whose means would have nowhere to go."""
    if lacking := lacking_bias(structure, groups):
        name = structure.network.name(lacking[0])
        raise ValueError(
            f"Bias propagation needs a bias in {name!r}, or a bias or batch norm on "
            "every path after it, and a built layer cannot gain one. Prune the copy "
            "that `unitprune.add_biases(model)` returns, or pass `is_bp=False`."
        )


def repair_means(structure: Structure, means: Means, keep: Keep) -> None:
    """Moves into the biases the means of the live units that `keep` leaves out."""
    require_biases(structure, means)
    removed = masks.current(structure) & ~keep
    changes = [
        change
        for node, shift in mean_shifts(structure, means, removed[None]).items()
        for change in _deposits(structure, node, shift, keep)
    ]
    for variable, change in changes:
        variable.assign_add(keras.ops.convert_to_tensor(change, variable.dtype))


def _deposits(
    structure: Structure, consumer: Node, shift: np.ndarray, keep: Keep
) -> Sequence[tuple[keras.Variable, np.ndarray]]:
    """The changes to variables that add `shift` [1, outputs] to a consumer."""
    facts, units = structure.facts, structure.units
    linear = structure.linear(consumer)
    if linear.bias is not None:
        calls = sum(node.op is consumer.op for node in structure.network.nodes)
        return [(linear.bias, shift[0] / calls)]
    tensor = consumer.outputs[0]
    moved = {tensor: _spread(structure, tensor, shift, units[tensor].axis)}
    found = []
    for node in _route(structure, consumer) or ():
        xs = [moved[tensor] for tensor in node.inputs if tensor in moved]
        later = facts[node].linear
        if later:
            # Units that go in this same cut are replaced whole, shift and all.
            live = keep[units[node.inputs[0]].ids].astype(later.kernel.dtype)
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
            change = offset.sign * _position_mean(x, offset.axis)[0]
            found.append((offset.variable, change))
    return found
