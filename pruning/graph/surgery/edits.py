"""The one value that says how a model changes."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.blocks import Block
from unitprune.graph.groups.structure import Keep


@dataclasses.dataclass(frozen=True, eq=False)
class Edits:
    """Changes to one model, in terms of its structure. A `Plan` is their saved form.

    Attributes:
        keep: The units that stay.
        added_biases: Products that get a bias of zeros.
        ranks: The products that are split, each with its rank.
        dropped: The residual blocks that their shortcuts replace.
    """

    keep: Keep
    added_biases: Collection[Node] = ()
    ranks: Mapping[Node, int] = dataclasses.field(default_factory=dict)
    dropped: Sequence[Block] = ()
