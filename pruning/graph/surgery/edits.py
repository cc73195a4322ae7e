"""The one value that says how a model changes."""

import dataclasses
from collections.abc import Collection

from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.structure import Keep


@dataclasses.dataclass(frozen=True, eq=False)
class Edits:
    """Changes to one model, in terms of its structure. A `Plan` is their saved form.

    Attributes:
        keep: The units that stay.
        added_biases: Products that get a bias of zeros.
    """

    keep: Keep
    added_biases: Collection[Node] = ()
