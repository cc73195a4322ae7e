"""A model's time as a function of its edits, from timing its layers one by one."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from unitprune.graph.execution.nodes import Node, Piece, Step, Whole, fill, refs
from unitprune.graph.groups.flow import Role
from unitprune.graph.groups.structure import Keep, Structure
from unitprune.graph.surgery import rebuild
from unitprune.graph.surgery.edits import Edits
from unitprune.graph.tracing import decomposition
from unitprune.methods.allocation import cost_model
from unitprune.methods.allocation.cost_model import Side, Term
from unitprune.methods.allocation.decisions import Decision, block_decisions
from unitprune.methods.evaluation import timing
from unitprune.methods.evaluation.timing import Job, Runtime
from unitprune.utils import progress

# A group with this few widths is timed at them all, as kernels favour some sizes.
_ALL_WIDTHS, _SOME_WIDTHS, _LITERT_WIDTHS = 12, 4, 3
_ROUNDS, _SECONDS = 5, 1.0
_JOBS_AT_ONCE = 200
# The settings that change a layer's time, and do not show in any shape of its own.
_SETTINGS = ("strides", "dilation_rate", "padding", "pool_size", "size", "data_format")


class _Trial(NamedTuple):
    """Edits to time a chain with, and the share of a side or the rank left."""

    size: float
    edits: Edits


@dataclasses.dataclass(eq=False)
class _Chain:
    """A layer with the pointwise ones after it, which a runtime may fuse with it."""

    nodes: list[Node]
    term: Term


def timed_terms(
    structure: Structure, decisions: Sequence[Decision], runtime: Runtime
) -> list[Term]:
    """The seconds of each layer that a decision changes."""
    return _Timer(structure, decisions, runtime).terms()


def discounted(term: Term, width: float, rank: float) -> Term:
    """A term whose savings from narrower sides, and from a split, are these shares."""

    def lessened(ratio: Any, share: float) -> Any:
        return np.maximum(ratio, 1 - share * (1 - np.asarray(ratio)))

    def halves(size: Any) -> tuple[Any, Any]:
        seconds = sum(term.halves(size)) if term.halves else term.whole
        half = term.whole * lessened(seconds / term.whole, rank) / 2
        return half, half

    sides = [
        dataclasses.replace(side, curve=(side.curve[0], lessened(side.curve[1], width)))
        for side in term.sides
        if side.curve
    ]
    return dataclasses.replace(term, sides=sides, halves=halves)


class _Timer:
    """Times each distinct chain whole, at some cuts of each side, and at some ranks."""

    def __init__(
        self, structure: Structure, decisions: Sequence[Decision], runtime: Runtime
    ) -> None:
        self._structure, self._decisions, self._runtime = structure, decisions, runtime
        self._owners = cost_model.unit_owners(structure, decisions)

    def terms(self) -> list[Term]:
        chains = [chain for chain in self._chains() if chain.term.decisions]
        whole = Edits(self._structure.keep_all())
        cuts = {x: self._side_trials(x) for chain in chains for x in chain.term.sides}
        splits = {chain: self._rank_trials(chain.term) for chain in chains}
        # With all of a chain's sides at their narrowest.
        narrowest = {
            chain: Edits(
                np.all(
                    [whole.keep, *(cuts[x][0].edits.keep for x in chain.term.sides)], 0
                )
            )
            for chain in chains
        }
        wanted = {}
        for chain in chains:
            trials = [
                *(x for side in chain.term.sides for x in cuts[side]),
                *splits[chain],
            ]
            for edits in (whole, narrowest[chain], *(trial.edits for trial in trials)):
                wanted[self._key(chain, edits)] = chain, edits
        times = self._time_all(wanted)

        def time(chain: _Chain, edits: Edits) -> float:
            return max(times[self._key(chain, edits)], 1e-9)

        for chain in chains:
            term = chain.term
            term.whole = time(chain, whole)
            for side in term.sides:
                ratios = [time(chain, trial.edits) / term.whole for trial in cuts[side]]
                side.curve = [*(trial.size for trial in cuts[side]), 1], [*ratios, 1]
            _set_overlap(term, time(chain, narrowest[chain]))
            if trials := splits[chain]:
                seconds = [time(chain, trial.edits) for trial in trials]
                term.halves = functools.partial(
                    _halves, [x.size for x in trials], seconds
                )
        return [chain.term for chain in chains]

    def _chains(self) -> Iterator[_Chain]:
        structure, network, taken = (
            self._structure,
            self._structure.network,
            set[Node](),
        )
        in_block = block_decisions(self._decisions)
        ranks = {
            decision.subject.host or decision.subject: index
            for index, decision in enumerate(self._decisions)
            if decision.edit == "rank"
        }
        unread = {tensor for node in network.nodes for tensor in node.hidden_states}
        for node in network.nodes:
            if node in taken or node.outputs[0] in unread:
                continue
            nodes = [node]
            while (reader := network.only_reader(nodes[-1])) and len(
                reader.inputs
            ) == 1:
                if structure.facts[reader].role is not Role.POINTWISE:
                    break
                nodes.append(reader)
            taken.update(nodes)
            term = Term(0, self._sides(node), rank=ranks.get(node))
            # What only moves values about takes little time, and may need real ones.
            is_work = (
                structure.costs[node] or structure.facts[node].role is Role.POINTWISE
            )
            term.block = in_block.get(node) if is_work or term.sides else None
            yield _Chain(nodes, term)

    def _sides(self, node: Node) -> list[Side]:
        structure = self._structure
        read = [structure.units[t].ids for t in node.inputs if t in structure.units]
        runs = (np.concatenate(x) for x in (read, structure.facts[node].made) if x)
        sides = [Side.of(ids, self._owners, self._decisions) for ids in runs]
        sides = [side for side in sides if side.per_unit]
        is_one = len(sides) == 2 and sides[0].per_unit.keys() & sides[1].per_unit.keys()
        return sides[:1] if is_one else sides

    def _count(self, options: int) -> int:
        """At how many of some options to measure."""
        most = _ALL_WIDTHS if options < _ALL_WIDTHS else _SOME_WIDTHS
        most = most if self._runtime.name == "keras" else _LITERT_WIDTHS
        return max(1, min(options, most))

    def _side_trials(self, side: Side) -> list[_Trial]:
        """Some cuts of a side's groups, narrowest first."""
        decisions = {self._decisions[i]: share for i, share in side.per_unit.items()}
        count, found = self._count(max(len(x.sizes) for x in decisions) - 1), []
        for step in range(count):
            keep, share = self._structure.keep_all(), side.fixed
            for decision, per_unit in decisions.items():
                group, sizes = decision.subject, decision.sizes
                width = sizes[round(step / count * (len(sizes) - 1))]
                keep[group.start + width : group.start + group.width] = False
                share += per_unit * width
            found.append(_Trial(share, Edits(keep)))
        return found

    def _rank_trials(self, term: Term) -> list[_Trial]:
        if term.rank is None:
            return []
        decision, keep = self._decisions[term.rank], self._structure.keep_all()
        ranks = decision.sizes[:-1].astype(int)
        places = np.linspace(0, len(ranks) - 1, self._count(len(ranks))).round()
        return [
            _Trial(rank, Edits(keep, ranks={decision.subject: rank}))
            for rank in ranks[places.astype(int)].tolist()
        ]

    def _time_all(self, wanted: dict[str, tuple[_Chain, Edits]]) -> dict[str, float]:
        times, keys = dict[str, float](), list(wanted)
        idle = Job(lambda xs: xs[0] + 1, [], [np.zeros(1, np.float32)])
        with progress.if_slow("timing layers", len(keys), "size") as bar:
            while keys:
                jobs, size = dict[str, Job](), 0
                while keys and len(jobs) < _JOBS_AT_ONCE and size < 2**29:
                    job = jobs[keys[0]] = self._job(*wanted[keys[0]])
                    size += sum(x.nbytes for x in job.inputs)
                    del keys[0]
                runners = self._runtime.runners([idle, *jobs.values()])
                # The best time of each, since nothing makes a layer faster by chance.
                overhead, *found = timing.take_turns(runners, _ROUNDS, _SECONDS).min(
                    axis=0
                )
                times.update(zip(jobs, np.array(found) - overhead, strict=True))
                bar.advance(len(jobs))
        return times

    def _shapes(self, tensors: Sequence[int], keep: Keep) -> list[list[int]]:
        structure, shapes = self._structure, []
        for tensor in tensors:
            shape = list(structure.network.specs[tensor].shape)
            shape[:1] = [self._runtime.batch_size * structure.network.rows(tensor)][
                : len(shape)
            ]
            if units := structure.units.get(tensor):
                shape[units.axis] = int(keep[units.ids].sum())
            shapes.append(shape)
        return shapes

    def _key(self, chain: _Chain, edits: Edits) -> str:
        """Equal for chains that do the same work."""
        structure, keep = self._structure, edits.keep
        parts: list[Any] = [
            self._shapes(chain.nodes[0].inputs, keep),
            *edits.ranks.values(),
        ]
        for node in chain.nodes:
            facts = structure.facts[node]
            sizes = [
                structure.kept_shape(variable, keep) for variable in facts.variables
            ]
            settings = [getattr(node.layer, name, None) for name in _SETTINGS]
            parts.append([type(node.op), facts.activation, settings, sizes])
        return repr(parts)

    def _edited(self, node: Node, edits: Edits) -> list[Node]:
        """A call on its own, with the edits. A split layer makes two."""
        if not isinstance(node.op, Piece):
            return rebuild.edited_calls(self._structure, edits, node)
        if not decomposition.halves(node.layer):  # It only reshapes.
            return [node]
        whole: Any = self._wholes[node]
        (narrow,) = rebuild.edited_calls(self._structure, edits, whole)
        tensors, specs = refs(whole.arguments), self._structure.network.specs
        inputs = [
            keras.KerasTensor(shape, specs[tensor].dtype)
            for tensor, shape in zip(
                tensors, self._shapes(tensors, edits.keep), strict=True
            )
        ]
        args, kwargs = fill(whole.arguments, inputs)
        narrow.op(*args, **kwargs)  # Builds it.
        return [dataclasses.replace(node, op=type(node.op)(narrow.op))]

    @functools.cached_property
    def _wholes(self) -> dict[Step, Whole]:
        """For each piece of a layer, the call of the whole layer."""
        found, waiting = {}, list(self._structure.network.root.steps)
        while waiting:
            step = waiting.pop()
            if isinstance(step, Whole):
                found.update(dict.fromkeys(step.steps, step))
            waiting += getattr(step, "steps", ())
        return found

    def _job(self, chain: _Chain, edits: Edits) -> Job:
        network, first, keep = self._structure.network, chain.nodes[0], edits.keep
        copies = [copy for node in chain.nodes for copy in self._edited(node, edits)]
        rng = np.random.default_rng(0)
        inputs = [
            np.resize(rng.random(1009, np.float32), shape).astype(
                network.specs[tensor].dtype
            )
            for tensor, shape in zip(
                first.inputs, self._shapes(first.inputs, keep), strict=True
            )
        ]

        def run(xs: Any) -> Any:
            for node in copies:
                xs = node(xs, as_it_is=True)
            return xs

        run([keras.KerasTensor(x.shape, x.dtype.name) for x in inputs])  # Builds them.
        return Job(
            run, [v for n in copies for v in getattr(n.layer, "variables", ())], inputs
        )


def _set_overlap(term: Term, narrowest_seconds: float) -> None:
    """Fits how far two sides' savings overlap, from the time with both narrowest."""
    savings = [max(1 - side.curve[1][0], 0.05) for side in term.sides if side.curve]
    if len(savings) == 2:
        first, second = savings
        shared = first + second - (1 - narrowest_seconds / term.whole)
        term.overlap = np.clip(shared / (first * second), 0, 1 / max(savings))


def _halves(ranks: list[float], seconds: list[float], rank: Any) -> tuple[Any, Any]:
    """The two layers of a split are timed together, and are taken to be alike."""
    half = np.interp(rank, ranks, seconds) / 2
    return half, half
