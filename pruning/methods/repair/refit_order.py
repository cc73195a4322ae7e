"""Which layers a refit changes, in order, and which replace a dropped block."""

from collections.abc import Sequence

from unitprune.graph.execution.nodes import Entry, Node
from unitprune.graph.groups import blocks
from unitprune.graph.groups.blocks import Block
from unitprune.graph.groups.flow import Role
from unitprune.graph.groups.structure import Structure
from unitprune.graph.surgery.edits import Edits


def affected_layers(structure: Structure, edits: Edits) -> list[Node]:
    """The linear layers and batch norms that the edits affect, in order.

    Of two branches that join, the shallower goes first. The deeper has more
    weights with which to correct their sum.
    """
    network, facts = structure.network, structure.facts
    consumers = structure.consumers_of(structure.cut_groups(edits.keep))
    before_dropped = [
        x for block in edits.dropped for x in _last_products(structure, block)
    ]
    joins = [block.join for block in edits.dropped]
    changing = network.downstream([*consumers, *edits.ranks, *before_dropped, *joins])
    depths: dict[Node, int] = {}
    for node in network.nodes:
        before = (depths[network.makers[t]] for t in node.inputs if t in network.makers)
        depths[node] = max(before, default=0) + 1
    return [
        node
        for node in sorted(structure.every_node, key=lambda n: depths[n.host or n])
        if (node.host or node) in changing
        and not network.is_shared(node)
        and None not in network.specs[(node.host or node).outputs[0]].shape
        and (facts[node].norm or getattr(facts[node].linear, "fit", None) == "any")
    ]


def _last_products(structure: Structure, block: Block) -> list[Node]:
    """The products that make a block's input, up to the sum before it."""
    network, found = structure.network, []
    waiting = [(blocks.source(network, block.shortcut), False)]
    while waiting:
        tensor, is_past_sum = waiting.pop()
        if (maker := network.makers.get(tensor)) is None:
            continue
        facts, is_sum = structure.facts[maker], len(maker.inputs) > 1
        if facts.linear:
            found.append(maker)
        elif facts.role is Role.POINTWISE and not (is_sum and is_past_sum):
            waiting += [(each, is_sum or is_past_sum) for each in maker.inputs]
    return found


def stand_ins(structure: Structure, dropped: Sequence[Block]) -> dict[Node, Node]:
    """For each node whose output only fed a dropped block, that block's sum.

    The node now stands in for the block, so it can aim at what the block gave.
    """
    network, found = structure.network, {}
    for block in dropped:
        tensor = blocks.source(network, block.shortcut)
        maker, others = (
            network.makers.get(tensor),
            set(network.readers[tensor]) - block.nodes,
        )
        is_read_elsewhere = any(not isinstance(node.op, Entry) for node in others)
        if maker is None or tensor in network.outputs or is_read_elsewhere:
            continue
        facts = structure.facts[maker]
        if block.activation and facts.role is Role.POINTWISE:
            before = network.makers.get(maker.inputs[0])
            maker = before if before and network.only_reader(before) else None
        elif facts.activation not in (None, "linear"):
            continue
        if maker is not None:
            found[maker] = block.join
    return found
