"""What a model costs, in MACs, parameters, units or seconds, for any choice of sizes.

A cost is a sum of terms, one for each layer. A term depends on few decisions: the
widths on its two sides, its own rank, and whether its block stays.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from unitprune.graph.groups import costs
from unitprune.graph.groups.linear import Ids
from unitprune.graph.groups.structure import Structure
from unitprune.graph.surgery.splits import Split
from unitprune.methods.allocation.decisions import UNSPLIT, Decision, block_decisions

# A size for each decision. One of them may be an array, to cost all its options.
Sizes = Sequence[Any] | np.ndarray


@dataclasses.dataclass(eq=False)
class Side:
    """The inputs or the outputs of a layer, and how its cost falls with them.

    Attributes:
        per_unit: For some decisions, the share of the side that one unit is.
        fixed: The share that cannot change.
        curve: Shares, and the measured ratios of the cost there. None: they are equal.
    """

    per_unit: dict[int, float]
    fixed: float
    curve: tuple[list[float], list[float]] | None = None

    @classmethod
    def of(cls, ids: Ids, owners: np.ndarray, decisions: Sequence[Decision]) -> "Side":
        """The side that has these units. `owners` is as from `unit_owners`."""
        indices, counts = np.unique(owners[ids], return_counts=True)
        shares = dict(zip(indices.tolist(), (counts / len(ids)).tolist(), strict=True))
        fixed = shares.pop(-1, 0.0) if len(ids) else 1.0
        return cls(
            {i: x / decisions[i].subject.width for i, x in shares.items()}, fixed
        )

    def ratio(self, sizes: Sizes) -> Any:
        """The layer's cost, as a share of its full one, if only this side changed."""
        share = self.fixed + sum(x * sizes[i] for i, x in self.per_unit.items())
        return share if self.curve is None else np.interp(share, *self.curve)


@dataclasses.dataclass(eq=False)
class Term:
    """One layer's cost.

    Attributes:
        whole: Before any edit.
        sides: Its inputs and its outputs, or fewer.
        block: The decision on the block that it is in, if any.
        rank: The decision on its rank, if any.
        halves: From a rank to the costs of the two layers, at full width.
        overlap: How far the savings of its sides overlap. At 1, their ratios multiply.
    """

    whole: float
    sides: Sequence[Side] = ()
    block: int | None = None
    rank: int | None = None
    halves: Callable[[Any], tuple[Any, Any]] | None = None
    overlap: float = 1

    @property
    def decisions(self) -> set[int]:
        """The decisions that it depends on."""
        own = (index for index in (self.block, self.rank) if index is not None)
        return {*own, *(index for side in self.sides for index in side.per_unit)}

    def __call__(self, sizes: Sizes) -> Any:
        first, second, *_ = (*(side.ratio(sizes) for side in self.sides), 1, 1)
        both_saved = self.overlap * (1 - first) * (1 - second)
        cost = self.whole * (first + second - 1 + both_saved)
        if self.rank is not None and self.halves is not None:
            is_split = sizes[self.rank] != UNSPLIT
            one, other = self.halves(np.where(is_split, sizes[self.rank], 0))
            cost = np.where(is_split, one * first + other * second, cost)
        return cost if self.block is None else cost * sizes[self.block]


class Costs(Protocol):
    """What an allocation needs of a cost. `CostModel` describes the two calls."""

    def __call__(self, sizes: Sizes) -> float: ...

    def part(self, sizes: Sizes, index: int, options: np.ndarray) -> np.ndarray: ...


class CostModel:
    """The sum of some terms, and of a rest that no decision changes.

    Args:
        terms: The terms.
        decisions: What their indices refer to.
        total: The model's whole cost.
    """

    def __init__(
        self, terms: Sequence[Term], decisions: Sequence[Decision], total: float
    ) -> None:
        self._terms = [term for term in terms if term.decisions]
        self._rest = max(0, total - sum(term.whole for term in self._terms))
        self._touched: list[list[Term]] = [[] for _ in decisions]
        for term in self._terms:
            for index in term.decisions:
                self._touched[index].append(term)

    def __call__(self, sizes: Sizes) -> float:
        """The cost at these sizes."""
        return self._rest + float(sum(term(sizes) for term in self._terms))

    def part(self, sizes: Sizes, index: int, options: np.ndarray) -> np.ndarray:
        """The part of the cost that one decision changes, for each of its options."""
        varied = [*sizes[:index], options, *sizes[index + 1 :]]
        parts = (term(varied) for term in self._touched[index])
        return sum(parts, np.zeros(len(options)))


def unit_owners(structure: Structure, decisions: Sequence[Decision]) -> np.ndarray:
    """For each unit, the index of the decision on its group, or -1."""
    owners = np.full(structure.unit_count, -1)
    for index, decision in enumerate(decisions):
        if decision.edit == "width":
            owners[decision.subject.ids] = index
    return owners


def counted(
    structure: Structure, decisions: Sequence[Decision], measure: str
) -> CostModel:
    """The exact "macs", "params" or "units". Locked units are not counted."""
    if measure == "units":
        terms = [
            Term(x.subject.width, [Side({index: 1 / x.subject.width}, 0)])
            for index, x in enumerate(decisions)
        ]
        total = sum(group.width for group in structure.groups if not group.locked)
        return CostModel(terms, decisions, total)
    count = costs.macs if measure == "macs" else costs.params
    terms = [term for _, term in counted_terms(structure, decisions, measure)]
    return CostModel(terms, decisions, count(structure, structure.keep_all()))


def counted_terms(
    structure: Structure, decisions: Sequence[Decision], measure: str
) -> Iterator[tuple[costs.Part, Term]]:
    """Each part of the "macs" or the "params", with its term."""
    owners, in_block = unit_owners(structure, decisions), block_decisions(decisions)
    # A split changes its layer's one count of MACs, or else its kernel's size.
    split_parts = {
        (node.host or node, None if measure == "macs" else id(kernel)): (index, node)
        for index, decision in enumerate(decisions)
        if decision.edit == "rank"
        for node in [decision.subject]
        for kernel in [structure.linear(node).kernel.variable]
    }
    for part in costs.parts(structure, measure):
        node, key, whole, runs = part
        term = Term(whole, block=in_block.get(node))
        if (node, key) in split_parts:
            term.rank, product = split_parts[node, key]
            term.halves = _halves(Split(structure, product), measure)
            runs = structure.linear(product).inputs, structure.linear(product).outputs
        else:
            runs = [ids for ids in runs if (owners[ids] >= 0).any()][:2]
        term.sides = [Side.of(ids, owners, decisions) for ids in runs]
        yield part, term


def _halves(split: Split, measure: str) -> Callable[[Any], tuple[Any, Any]]:
    uses = split.positions if measure == "macs" else (1, 1)
    first, second = np.multiply(split.weights_per_rank, uses)
    return lambda rank: (first * rank, second * rank)
