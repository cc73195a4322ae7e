"""Residual blocks: branches whose result is added to their own input."""

import dataclasses
from collections.abc import Iterable, Mapping

from unitprune.graph.execution.network import Network
from unitprune.graph.execution.nodes import Entry, Node, Scope, refs
from unitprune.graph.groups.flow import Role
from unitprune.graph.groups.structure import Structure

# Activations that change nothing when they are applied a second time.
_IDEMPOTENT = ("relu", "relu6")


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """A residual block with an identity shortcut, which can take its place.

    Attributes:
        name: That of its last layer with a kernel.
        join: The sum of the shortcut and the branch.
        shortcut: The tensor that the sum reads as it is.
        activation: A ReLU after the sum that the shortcut has passed already, if any.
        nodes: Everything that goes with it: the branch, the sum and that ReLU.
    """

    name: str
    join: Node
    shortcut: int
    activation: Node | None
    nodes: frozenset[Node]


def bypasses(blocks: Iterable[Block]) -> dict[Node, int]:
    """The nodes that just hand on an input once blocks are dropped, with that input."""
    found = {}
    for block in blocks:
        found[block.join] = block.shortcut
        if block.activation:
            found[block.activation] = block.activation.inputs[0]
    return found


def used_tensors(network: Network, bypassed: Mapping[Node, int]) -> set[int]:
    """The tensors that the model, or a model nested in it, still has to compute."""
    used = {*network.outputs, *_unread_results(network, network.root)}
    for node in reversed(network.nodes):
        if used.intersection(node.outputs):
            used.update([bypassed[node]] if node in bypassed else node.inputs)
    return used


def _unread_results(network: Network, scope: Scope) -> Iterable[int]:
    yield from (t for t in refs(scope.result) if not network.readers[t])
    waiting = list(scope.steps)
    while waiting:
        step = waiting.pop()
        if isinstance(step, Scope):
            yield from _unread_results(network, step)
        else:
            waiting += getattr(step, "steps", ())


def source(network: Network, tensor: int) -> int:
    """A tensor as it was before it was handed into any nested models."""
    while (maker := network.makers.get(tensor)) and isinstance(maker.op, Entry):
        tensor = maker.inputs[0]
    return tensor


def find_blocks(structure: Structure) -> list[Block]:
    """The blocks that can be dropped, in any combination, in the network's order."""
    network = structure.network
    used = used_tensors(network, {})
    found = [
        block
        for node in network.nodes
        if (shortcut := _shortcut(structure, node)) is not None
        and (block := _block(structure, node, shortcut, used))
    ]
    # A long skip around other blocks is no block itself.
    found = [
        block
        for block in found
        if not any(other is not block and other.join in block.nodes for other in found)
    ]
    # Keras refuses an input that nothing reads, such as a mask with no attention left.
    inputs = used.intersection(network.inputs)
    while missing := inputs - used_tensors(network, bypasses(found)):
        readers = network.downstream([n for t in missing for n in network.readers[t]])
        found.remove(next(block for block in found if block.join in readers))
    return found


def _shortcut(structure: Structure, node: Node) -> int | None:
    """If a node adds a tensor to something computed from it, that tensor."""
    network, facts = structure.network, structure.facts[node]
    is_sum = facts.role is Role.POINTWISE and facts.passes_shift
    if not is_sum or len(set(node.inputs)) != 2 or len(node.inputs) != 2:
        return None
    if network.is_shared(node) or node.outputs[0] in network.outputs:
        return None
    total = network.specs[node.outputs[0]]
    for shortcut, branch in (node.inputs, node.inputs[::-1]):
        spec, start = network.specs[shortcut], source(network, shortcut)
        before = network.needed([start], [branch])
        is_residual = any(start in each.inputs for each in before)
        if is_residual and (spec.shape, spec.dtype) == (total.shape, total.dtype):
            return shortcut
    return None


def _block(
    structure: Structure, join: Node, shortcut: int, used: set[int]
) -> Block | None:
    network = structure.network
    unused = used - used_tensors(network, {join: shortcut})
    branch = [node for node in network.nodes if unused.intersection(node.outputs)]
    with_kernels = [
        node
        for node in branch
        if any(len(w.shape) > 1 for w in getattr(node.layer, "weights", ()))
    ]
    others = (n for n in network.nodes if n not in branch and used & set(n.outputs))
    if not with_kernels or _weights(branch) & _weights(others):
        return None
    activation = _repeated_activation(structure, join, shortcut)
    nodes = frozenset(filter(None, (*branch, join, activation)))
    return Block(network.name(with_kernels[-1]), join, shortcut, activation, nodes)


def _weights(nodes: Iterable[Node]) -> set[int]:
    return {id(w) for node in nodes for w in getattr(node.layer, "weights", ())}


def _repeated_activation(
    structure: Structure, join: Node, shortcut: int
) -> Node | None:
    network, facts = structure.network, structure.facts
    after = network.only_reader(join)
    before = network.makers.get(structure.before_routing(source(network, shortcut)))
    if after is None or before is None or facts[after].role is not Role.POINTWISE:
        return None
    if network.is_shared(after) or after.outputs[0] in network.outputs:
        return None
    name = facts[after].activation
    return after if name in _IDEMPOTENT and name == facts[before].activation else None
