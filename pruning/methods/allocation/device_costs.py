"""Estimates of an int8 model's flash and RAM, for any choice of sizes.

Flash is a sum over the layers. RAM is a peak: the most that the tensors which are alive
at one operator take, and on top of that what the runtime keeps for each operator.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from unitprune.graph.groups import fusion
from unitprune.graph.groups.fusion import Operator
from unitprune.graph.groups.structure import Structure
from unitprune.graph.surgery.splits import Split
from unitprune.methods.allocation import cost_model
from unitprune.methods.allocation.cost_model import CostModel, Side, Sizes, Term
from unitprune.methods.allocation.decisions import UNSPLIT, Decision, block_decisions


@dataclasses.dataclass(frozen=True)
class _Overhead:
    """Bytes besides the weights and the activations, from fits to converted models.

    Attributes:
        model: Once.
        operator: For each operator.
        kernel: More, for one with a kernel.
        channel: For each output channel of such an operator.
    """

    model: int
    operator: int
    kernel: int
    channel: int

    def of_split(self, rank: Any) -> tuple[Any, Any]:
        """What the first half of a split adds: for itself, and for its channels."""
        return self.operator + self.kernel, self.channel * rank


# A channel has a bias, and a scale and a zero point for both that and its weights.
_FLASH = _Overhead(model=800, operator=200, kernel=260, channel=28)
# A channel has a multiplier and a shift.
_RAM = _Overhead(model=1400, operator=170, kernel=110, channel=8)
# Where nothing can be measured, an estimate must rather be too high.
_MARGIN = 1.05
_ALIGNMENT = 16


class _Terms:
    """Makes terms for a model's operators and tensors."""

    def __init__(self, structure: Structure, decisions: Sequence[Decision]) -> None:
        self.structure, self.decisions = structure, decisions
        self.operators, self.outputs = fusion.operators(structure)
        self.blocks = block_decisions(decisions)
        self.ranks = {
            decision.subject: index
            for index, decision in enumerate(decisions)
            if decision.edit == "rank"
        }
        self._owners = cost_model.unit_owners(structure, decisions)

    def proportional(self, tensor: int, whole: float, block: int | None = None) -> Term:
        """A cost that falls with a tensor's units."""
        units = self.structure.units.get(tensor)
        sides = [Side.of(units.ids, self._owners, self.decisions)] if units else []
        return Term(whole, sides, block)

    def overheads(self, each: _Overhead) -> Iterator[Term]:
        structure = self.structure
        yield Term(each.model)
        for operator in self.operators:
            node, tensor = operator.node, operator.outputs[0]
            block = self.blocks.get(node)
            if not fusion.has_kernel(structure, node):
                yield Term(each.operator, block=block)
                continue
            fixed, units = each.operator + each.kernel, structure.units.get(tensor)
            channels = len(units.ids) if units else 1
            yield Term(fixed, block=block)
            yield self.proportional(tensor, each.channel * channels, block)
            if node in self.ranks:
                yield Term(0, block=block, rank=self.ranks[node], halves=each.of_split)


def _total(terms: Sequence[Term], decisions: Sequence[Decision]) -> CostModel:
    return CostModel(terms, decisions, sum(term.whole for term in terms))


class Flash:
    """The file's bytes.

    Attributes:
        cost_model: Gives them.
    """

    def __init__(self, structure: Structure, decisions: Sequence[Decision]) -> None:
        # Biases and batch norms count with their channels.
        matrices = {id(w) for w in structure.model.weights if len(w.shape) > 1}
        self._weights = [
            (structure.network.name(part.node), term)
            for part, term in cost_model.counted_terms(structure, decisions, "params")
            if part.variable in matrices
        ]
        overheads = _Terms(structure, decisions).overheads(_FLASH)
        terms = [*(term for _, term in self._weights), *overheads]
        self.cost_model = _total(terms, decisions)

    def __call__(self, sizes: Sizes) -> float:
        return self.cost_model(sizes)

    def largest_layer(self, sizes: Sizes) -> str:
        """The layer with the most weights at these sizes."""
        return max(self._weights, key=lambda x: x[1](sizes), default=("", 0))[0]


@dataclasses.dataclass(eq=False)
class _Moment:
    """The activations that are alive while one operator runs.

    Attributes:
        name: The operator's layer.
        freed: The inputs that nothing reads afterwards.
        held: The other tensors from before it.
        written: Its outputs.
        block: The decision on the block that it is in, if any.
        rank: The decision on its rank, if any.
        per_rank: The bytes between the two halves of its split, for each rank.
    """

    name: str
    freed: list[Term]
    held: list[Term]
    written: list[Term]
    block: int | None
    rank: int | None
    per_rank: int

    @functools.cached_property
    def decisions(self) -> set[int]:
        terms = (*self.freed, *self.held, *self.written)
        own = (index for index in (self.block, self.rank) if index is not None)
        return {*own, *(index for term in terms for index in term.decisions)}

    def __call__(self, sizes: Sizes) -> Any:
        freed, held, written = (
            sum(term(sizes) for term in terms)
            for terms in (self.freed, self.held, self.written)
        )
        own = freed + written
        if self.rank is not None:
            is_split = sizes[self.rank] != UNSPLIT
            between = self.per_rank * np.where(is_split, sizes[self.rank], 0)
            own = np.where(is_split, between + np.maximum(freed, written), own)
        return (held + own) * (1 if self.block is None else sizes[self.block])


class Ram:
    """The arena's bytes, where an activation takes `value_bytes`.

    Attributes:
        persistent: Gives what the runtime keeps throughout.
    """

    def __init__(
        self, structure: Structure, decisions: Sequence[Decision], value_bytes: int = 1
    ) -> None:
        terms = _Terms(structure, decisions)
        self.persistent = _total(list(terms.overheads(_RAM)), decisions)
        self._moments = list(_moments(terms, value_bytes))

    def __call__(self, sizes: Sizes) -> float:
        peak = max((float(moment(sizes)) for moment in self._moments), default=0)
        return self.persistent(sizes) + peak

    def planned(self) -> int:
        """The activations' bytes as the runtime lays them out, with nothing to decide.

        It puts each, from the largest down, in the lowest gap that is free for all its
        life. That can take a third more than the peak.
        """
        lives: dict[Term, set[int]] = {}
        for index, moment in enumerate(self._moments):
            for tensor in (*moment.freed, *moment.held, *moment.written):
                lives.setdefault(tensor, set()).add(index)
        placed: list[tuple[int, int, set[int]]] = []
        for tensor in sorted(lives, key=lambda each: each.whole)[::-1]:
            offset, size = 0, _aligned(tensor.whole)
            for start, end, life in sorted(placed, key=lambda each: each[0]):
                if life & lives[tensor] and start < offset + size:
                    offset = max(offset, end)
            placed.append((offset, offset + size, lives[tensor]))
        return max((end for _, end, _ in placed), default=0)

    def peak_layer(self, sizes: Sizes) -> str:
        """The layer at which the most is alive."""
        return max(self._moments, key=lambda moment: float(moment(sizes))).name

    def excess(self, most: float) -> "Excess":
        """A cost that is `most` wherever no operator has more than that alive."""
        return Excess(self._moments, most)


@dataclasses.dataclass(frozen=True)
class Excess:
    """A cost model: `most`, and what each operator needs beyond that."""

    moments: Sequence[_Moment]
    most: float

    def __call__(self, sizes: Sizes) -> float:
        return self.most + float(self._beyond(self.moments, sizes))

    def part(self, sizes: Sizes, index: int, options: np.ndarray) -> np.ndarray:
        """As for `CostModel`."""
        varied = [*sizes[:index], options, *sizes[index + 1 :]]
        touched = [moment for moment in self.moments if index in moment.decisions]
        return np.zeros(len(options)) + self._beyond(touched, varied)

    def _beyond(self, moments: Sequence[_Moment], sizes: Sizes) -> Any:
        return sum(np.maximum(moment(sizes) - self.most, 0) for moment in moments)


def _moments(terms: _Terms, value_bytes: int) -> Iterator[_Moment]:
    network, operators = terms.structure.network, terms.operators
    last_use = {t: i for i, operator in enumerate(operators) for t in operator.inputs}
    last_use.update(dict.fromkeys(terms.outputs, len(operators)))

    @functools.cache
    def size(tensor: int) -> Term:
        is_float = (
            network.specs[tensor] is None or "float" in network.specs[tensor].dtype
        )
        whole = network.example_bytes(tensor) / 4 * (value_bytes if is_float else 4)
        maker = network.makers.get(tensor)
        # A block's sum is replaced by its shortcut, and so is still there.
        block = terms.blocks.get(maker) if maker else None
        is_inside = block is not None and all(
            terms.blocks.get(reader) == block for reader in network.readers[tensor]
        )
        return terms.proportional(tensor, whole, block if is_inside else None)

    alive = set(network.inputs)
    for index, operator in enumerate(operators):
        freed = {tensor for tensor in alive if last_use.get(tensor, -1) <= index}
        yield _Moment(
            network.name(operator.node),
            list(map(size, freed)),
            list(map(size, alive - freed)),
            list(map(size, operator.outputs)),
            terms.blocks.get(operator.node),
            terms.ranks.get(operator.node),
            value_bytes * _split_positions(terms, operator),
        )
        alive = alive - freed | set(operator.outputs)


def _split_positions(terms: _Terms, operator: Operator) -> int:
    if operator.node not in terms.ranks:
        return 0
    return int(Split(terms.structure, operator.node).positions[0])


def safe_ram(structure: Structure, value_bytes: int = 1) -> int:
    """A model's arena as it is, with a margin for what the estimate cannot see."""
    ram = Ram(structure, [], value_bytes)
    return _aligned(_MARGIN * (ram.persistent([]) + ram.planned()))


def _aligned(size: float) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT
