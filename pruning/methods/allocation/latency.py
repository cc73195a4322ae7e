"""A model's time as a function of its widths, from timing its layers one by one."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from unitprune.graph.execution.nodes import Node, Piece, Step, Whole, fill, refs
from unitprune.graph.groups.flow import Role
from unitprune.graph.groups.structure import Group, Keep, Structure
from unitprune.graph.surgery import rebuild
from unitprune.graph.tracing import decomposition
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
    """A cut to time, and the share of a side's units that it keeps."""

    share: float
    keep: Keep


@dataclasses.dataclass(eq=False)
class _Side:
    """The inputs or the outputs of a block, with its time at some shares of them."""

    # The share that each unit of each group is, and that of the units that stay put.
    per_unit: np.ndarray
    fixed: float
    shares: list[float] = dataclasses.field(default_factory=list)
    ratios: list[float] = dataclasses.field(default_factory=list)

    def ratio(self, share: Any) -> Any:
        return np.interp(share, self.shares, self.ratios)


@dataclasses.dataclass(eq=False)
class _Block:
    """A layer with the pointwise ones after it, which a runtime may fuse with it."""

    nodes: list[Node]
    sides: list[_Side]
    seconds: float = 0
    # How far the savings of its two sides overlap. At 1, their ratios multiply.
    overlap: float = 1


class LatencyCost:
    """Each block's time at full width, less what each of its sides was seen to save.

    Args:
        structure: The model's structure.
        groups: The groups that may lose units.
        widths: For each, the widths that it may have, rising.
        runtime: Where to measure.
        seconds: The full model's time there.
    """

    def __init__(
        self,
        structure: Structure,
        groups: Sequence[Group],
        widths: Sequence[np.ndarray],
        runtime: Runtime,
        seconds: float,
    ) -> None:
        self._structure, self._groups, self._widths = structure, groups, widths
        self._runtime = runtime
        self._blocks = [block for block in self._find_blocks() if block.sides]
        self._measure()
        self._fixed = max(0, seconds - sum(block.seconds for block in self._blocks))
        self._touched = [
            [b for b in self._blocks if any(side.per_unit[index] for side in b.sides)]
            for index in range(len(groups))
        ]

    def __call__(self, widths: np.ndarray) -> float:
        """The seconds that these widths should take."""
        return self._fixed + float(sum(_time(b, widths, 0, 0) for b in self._blocks))

    def change(self, widths: np.ndarray, index: int, steps: np.ndarray) -> np.ndarray:
        """How that changes if one group's width changes by each of `steps`."""
        changes = (
            _time(block, widths, index, steps) - _time(block, widths, index, 0)
            for block in self._touched[index]
        )
        return sum(changes, 0.0 * steps)

    def _find_blocks(self) -> Iterator[_Block]:
        structure, network, taken = (
            self._structure,
            self._structure.network,
            set[Node](),
        )
        for node in network.nodes:
            if node in taken or node.outputs[0] in self._unread:
                continue
            nodes = [node]
            while (reader := network.only_reader(nodes[-1])) and len(
                reader.inputs
            ) == 1:
                if structure.facts[reader].role is not Role.POINTWISE:
                    break
                nodes.append(reader)
            taken.update(nodes)
            read = [structure.units[t].ids for t in node.inputs if t in structure.units]
            sides = list(
                filter(None, map(self._side, (read, structure.facts[node].made)))
            )
            if len(sides) == 2 and (sides[0].per_unit * sides[1].per_unit).any():
                sides = sides[:1]
            yield _Block(nodes, sides)

    @functools.cached_property
    def _unread(self) -> set[int]:
        return {
            tensor for node in self._structure.network.nodes for tensor in node.sides
        }

    def _side(self, runs: Sequence[np.ndarray]) -> _Side | None:
        ids = np.concatenate([np.zeros(0, int), *runs])
        held = np.array([np.count_nonzero(group.holds(ids)) for group in self._groups])
        if not held.any():
            return None
        full = np.array([group.width for group in self._groups])
        return _Side(held / full / len(ids), 1 - held.sum() / len(ids))

    def _trials(self, side: _Side) -> Iterator[_Trial]:
        """Some cuts of a side's groups, narrowest first, each with its share."""
        own = np.flatnonzero(side.per_unit).tolist()
        levels = max(len(self._widths[index]) for index in own) - 1
        most = _ALL_WIDTHS if levels < _ALL_WIDTHS else _SOME_WIDTHS
        most = most if self._runtime.name == "keras" else _LITERT_WIDTHS
        count = max(1, min(levels, most))
        for step in range(count):
            keep, share = self._structure.keep_all(), side.fixed
            for index in own:
                group, allowed = self._groups[index], self._widths[index]
                width = allowed[round(step / count * (len(allowed) - 1))]
                keep[group.start + width : group.start + group.width] = False
                share += side.per_unit[index] * width
            yield _Trial(share, keep)

    def _measure(self) -> None:
        """Times each distinct block once, whole and at some cuts of each side."""
        whole = self._structure.keep_all()
        trials = {
            side: list(self._trials(side))
            for block in self._blocks
            for side in block.sides
        }
        # With all of a block's sides at their narrowest.
        narrowest = {
            block: np.logical_and.reduce([trials[side][0].keep for side in block.sides])
            for block in self._blocks
        }
        wanted = {}
        for block in self._blocks:
            cuts = [trial.keep for side in block.sides for trial in trials[side]]
            for keep in (whole, narrowest[block], *cuts):
                wanted[self._key(block, keep)] = block, keep
        times = self._time_all(wanted)

        def time(block: _Block, keep: Keep) -> float:
            return max(times[self._key(block, keep)], 1e-9)

        for block in self._blocks:
            block.seconds = time(block, whole)
            for side in block.sides:
                cut = [time(block, trial.keep) for trial in trials[side]]
                side.shares = [*(trial.share for trial in trials[side]), 1]
                side.ratios = [*(seconds / block.seconds for seconds in cut), 1]
            if len(block.sides) == 2:
                first, second = (max(1 - side.ratios[0], 0.05) for side in block.sides)
                saved = 1 - time(block, narrowest[block]) / block.seconds
                block.overlap = np.clip(
                    (first + second - saved) / (first * second),
                    0,
                    1 / max(first, second),
                )

    def _time_all(self, wanted: dict[str, tuple[_Block, Keep]]) -> dict[str, float]:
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

    def _key(self, block: _Block, keep: Keep) -> str:
        """Equal for blocks that do the same work."""
        structure = self._structure
        parts: list[Any] = [self._shapes(block.nodes[0].inputs, keep)]
        for node in block.nodes:
            facts = structure.facts[node]
            sizes = [
                structure.kept_shape(variable, keep) for variable in facts.variables
            ]
            settings = [getattr(node.layer, name, None) for name in _SETTINGS]
            parts.append([type(node.op), facts.activation, settings, sizes])
        return repr(parts)

    def _narrow(self, node: Node, keep: Keep) -> Node:
        """A call on its own, with the widths of a cut."""
        if not isinstance(node.op, Piece):
            return rebuild.narrow_call(self._structure, keep, node)
        if not decomposition.halves(node.layer):  # It only reshapes.
            return node
        whole: Any = self._wholes[node]
        narrow = rebuild.narrow_call(self._structure, keep, whole)
        tensors, specs = refs(whole.arguments), self._structure.network.specs
        inputs = [
            keras.KerasTensor(shape, specs[tensor].dtype)
            for tensor, shape in zip(tensors, self._shapes(tensors, keep), strict=True)
        ]
        args, kwargs = fill(whole.arguments, inputs)
        narrow.op(*args, **kwargs)  # Builds it.
        return dataclasses.replace(node, op=type(node.op)(narrow.op))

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

    def _job(self, block: _Block, keep: Keep) -> Job:
        network, first = self._structure.network, block.nodes[0]
        copies = [self._narrow(node, keep) for node in block.nodes]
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


def _time(block: _Block, widths: np.ndarray, index: int, steps: Any) -> Any:
    """A block's seconds, if one group's width differs from `widths` by `steps`."""
    first, second, *_ = (
        *(
            1 - x.ratio(x.fixed + x.per_unit @ widths + x.per_unit[index] * steps)
            for x in block.sides
        ),
        0,
    )
    return block.seconds * (1 - first - second + block.overlap * first * second)
