"""What a planner may decide: each group's width, layer's rank and block's fate."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups import blocks
from unitprune.graph.groups.blocks import Block
from unitprune.graph.groups.structure import Group, Structure
from unitprune.graph.surgery import splits
from unitprune.graph.surgery.edits import Edits
from unitprune.methods.scoring import layer_choice
from unitprune.utils import checks, names

EDITS = ("width", "rank", "depth")
# The size of a layer that is not split.
UNSPLIT = math.inf
# A split must leave at most this share of its layer's cost, and save this many MACs for
# each value that it writes between its two layers. Milder ones save no time.
_MOST_COST_LEFT, _LEAST_MACS_PER_VALUE = 0.8, 16


@dataclasses.dataclass(frozen=True, eq=False)
class Candidates:
    """What may be edited in a model.

    Attributes:
        groups: The groups that may lose units.
        layers: The products that may be split.
        blocks: The residual blocks that may be dropped.
    """

    groups: Sequence[Group]
    layers: Sequence[Node] = ()
    blocks: Sequence[Block] = ()

    @classmethod
    def find(
        cls,
        structure: Structure,
        edits: Collection[str],
        exclude: str | Iterable[str] | None,
        inexact: bool = False,
    ) -> "Candidates":
        """All that these edits can change, apart from the excluded layers."""
        exclude = names.listed(exclude)
        groups = layer_choice.free_groups(structure, exclude, inexact)
        spared = {node for name in exclude for node in _nodes_named(structure, name)}
        layers = splits.splittable(structure) if "rank" in edits else []
        found = blocks.find_blocks(structure) if "depth" in edits else []
        return cls(
            groups if "width" in edits else [],
            [
                node
                for node in layers
                if (node.host or node) not in spared
                and len(allowed_ranks(splits.Split(structure, node), 1)) > 1
            ],
            [block for block in found if not block.nodes & spared],
        )


def _nodes_named(structure: Structure, name: str) -> list[Node]:
    """The calls of a layer, of those in a nested model, or of a group's producers."""
    network = structure.network
    if "#" in name and name in structure.by_name:
        return structure.producers[structure.by_name[name]]
    if inside := network.inside(name):
        return inside
    layer = network.find(name).layer
    return [node for node in network.nodes if node.layer is layer]


@dataclasses.dataclass(frozen=True, eq=False)
class Decision:
    """One thing to decide, with its options.

    Attributes:
        name: The group's, the layer's or the block's.
        edit: "width", "rank" or "depth".
        sizes: The options, rising. They are widths, or ranks, or 0 and 1 for a block.
            The last changes nothing, unless there is a cap. As a rank, it is infinite.
        subject: The `Group`, the product's `Node` or the `Block`.
    """

    name: str
    edit: str
    sizes: np.ndarray
    subject: Any

    def with_sizes(self, sizes: np.ndarray) -> "Decision":
        """The same decision with other options."""
        return dataclasses.replace(self, sizes=sizes)

    def capped(self, most: float) -> "Decision":
        """Without the options above a size, which is itself one of them."""
        if most >= self.sizes[-1]:
            return self
        sizes = np.append(self.sizes[self.sizes < most], most)
        return self.with_sizes(sizes.astype(self.sizes.dtype))


# Takes from a decision the options that a limit forbids.
Cap = Callable[[Decision], Decision]


def size_in(edits: Edits, decision: Decision) -> float:
    """The option that some edits have taken."""
    if decision.edit == "width":
        return int(edits.keep[decision.subject.ids].sum())
    if decision.edit == "rank":
        return edits.ranks.get(decision.subject, UNSPLIT)
    return int(decision.subject not in edits.dropped)


def read_edits(edits: Any) -> tuple[str, ...]:
    """Checks one kind of edit, or several."""
    is_several = isinstance(edits, Iterable) and not isinstance(edits, str)
    listed = list(edits) if is_several else [edits]
    for edit in listed or [edits]:
        if not isinstance(edit, str) or edit not in EDITS:
            raise ValueError(checks.unknown("edit", edit, EDITS))
    return tuple(edit for edit in EDITS if edit in listed)


def allowed_widths(width: int, round_to: int | None) -> np.ndarray:
    """The widths that a group may have, rising. Its own is always one of them."""
    if round_to is None:
        round_to = 8 if width >= 128 else 4 if width >= 64 else 2 if width >= 32 else 1
    return np.append(np.arange(round_to, width, round_to), width)


def allowed_ranks(split: splits.Split, round_to: int | None) -> np.ndarray:
    """The ranks that are worth a split, rising, and then `UNSPLIT`."""
    (rows, columns), (first, second) = split.weights_per_rank, split.positions
    whole, per_rank = second * rows * columns, first * rows + second * columns
    most = min(
        _MOST_COST_LEFT * whole / per_rank,
        whole / (per_rank + _LEAST_MACS_PER_VALUE * first),
    )
    if round_to is None:
        round_to = 16 if most >= 48 else 8 if most >= 32 else 4 if most >= 16 else 1
    return np.append(np.arange(round_to, math.floor(most) + 1, round_to), UNSPLIT)


def decisions_for(
    structure: Structure,
    candidates: Candidates,
    widths: Sequence[np.ndarray],
    round_to: int | None,
) -> list[Decision]:
    """A decision for each candidate, given the widths that its groups may have."""
    pairs = zip(candidates.groups, widths, strict=True)
    found = [Decision(group.name, "width", sizes, group) for group, sizes in pairs]
    for node in candidates.layers:
        ranks = allowed_ranks(splits.Split(structure, node), round_to)
        name = structure.network.name(node.host or node)
        found += [Decision(name, "rank", ranks, node)] if len(ranks) > 1 else []
    fates = np.array([0, 1])
    return [*found, *(Decision(x.name, "depth", fates, x) for x in candidates.blocks)]


def enclosing_blocks(
    structure: Structure, decisions: Sequence[Decision]
) -> dict[int, int]:
    """For each decision that dropping a block would void, the block's decision."""
    owners = block_decisions(decisions)
    found = {}
    for index, decision in enumerate(decisions):
        subject = decision.subject
        nodes = [subject] if decision.edit == "rank" else []
        if decision.edit == "width":
            nodes = [*structure.producers[subject], *structure.consumers[subject]]
        around = {owners.get(node.host or node) for node in nodes}
        if len(around) == 1 and (block := around.pop()) is not None:
            found[index] = block
    return found


def block_decisions(decisions: Sequence[Decision]) -> dict[Node, int]:
    """For each node in a block that may be dropped, the index of that decision."""
    return {
        node: index
        for index, decision in enumerate(decisions)
        if decision.edit == "depth"
        for node in decision.subject.nodes
    }


def to_edits(
    structure: Structure,
    decisions: Sequence[Decision],
    choice: Sequence[int],
    orders: Mapping[Group, np.ndarray] | None = None,
) -> Edits:
    """The edits for one option of each decision.

    Args:
        structure: The model's structure.
        decisions: The decisions.
        choice: The index of each one's option.
        orders: For each group, its units in the order in which they go. Without it,
            any go, which will do for timing.
    """
    keep, ranks, dropped = structure.keep_all(), {}, []
    enclosing = enclosing_blocks(structure, decisions)
    sizes = [x.sizes[option] for x, option in zip(decisions, choice, strict=True)]
    for index, (decision, size) in enumerate(zip(decisions, sizes, strict=True)):
        is_void = index in enclosing and not sizes[enclosing[index]]
        if is_void or size == UNSPLIT:
            continue
        size, subject = int(size), decision.subject
        if decision.edit == "width":
            order = np.arange(subject.width) if orders is None else orders[subject]
            keep[subject.start + order[: subject.width - size]] = False
        elif decision.edit == "rank":
            ranks[subject] = size
        elif not size:
            dropped.append(subject)
    return Edits(keep, ranks=ranks, dropped=dropped)
