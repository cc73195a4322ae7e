"""A model's time as a function of its widths, from timing its layers one by one."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from unitprune import progress
from unitprune.graph import costs, rebuild
from unitprune.graph.flow import Role
from unitprune.graph.steps import Node, Piece
from unitprune.graph.structure import Group, Keep, Structure
from unitprune.methods import runtimes
from unitprune.methods.runtimes import Job, Runtime

# A group with this few widths is timed at them all, as kernels favour some sizes.
_ALL_WIDTHS, _SOME_WIDTHS, _LITERT_WIDTHS = 12, 4, 3
_ROUNDS, _SECONDS = 5, 1.0
_JOBS_AT_ONCE = 200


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
        self._measure(seconds)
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

    def _trials(self, side: _Side) -> Iterator[tuple[float, Keep]]:
        """Some cuts of a side's groups, narrowest first, each with its share."""
        own = np.flatnonzero(side.per_unit).tolist()
        levels = max(len(self._widths[index]) for index in own) - 1
        most = _ALL_WIDTHS if levels < _ALL_WIDTHS else _SOME_WIDTHS
        count = min(levels, most if self._runtime.name == "keras" else _LITERT_WIDTHS)
        for step in range(count):
            keep, share = self._structure.keep_all(), side.fixed
            for index in own:
                group, allowed = self._groups[index], self._widths[index]
                width = allowed[round(step / count * (len(allowed) - 1))]
                keep[group.start + width : group.start + group.width] = False
                share += side.per_unit[index] * width
            yield share, keep

    def _measure(self, seconds: float) -> None:
        """Times each distinct block once. What cannot run alone goes by its MACs."""
        structure, whole = self._structure, self._structure.keep_all()
        rate = seconds / max(1, costs.macs(structure, whole))
        keys, wanted = {}, {}
        for block in self._blocks:
            cuts = [[(1.0, whole)], *(list(self._trials(side)) for side in block.sides)]
            if len(block.sides) == 2:  # Both at their narrowest.
                cuts[0].append((0, cuts[1][0][1] & cuts[2][0][1]))
            keys[block] = [
                [(x, self._key(block, k), k) for x, k in each] for each in cuts
            ]
            if not isinstance(block.nodes[0].op, Piece):
                wanted.update(
                    {key: (block, k) for each in keys[block] for _, key, k in each}
                )
        times = self._time_all(wanted)

        def time(block: _Block, key: str, keep: Keep) -> float:
            macs = costs.node_macs(structure, block.nodes[0], keep) or 0
            return max(times.get(key, rate * macs), 1e-9)

        for block, ((full, *corner), *sides) in keys.items():
            block.seconds = time(block, *full[1:])
            for side, trials in zip(block.sides, sides, strict=True):
                side.shares = [*(trial[0] for trial in trials), 1]
                side.ratios = [
                    *(time(block, *x[1:]) / block.seconds for x in trials),
                    1,
                ]
            if corner:
                first, second = (max(1 - side.ratios[0], 0.05) for side in block.sides)
                twice = first + second - 1 + time(block, *corner[0][1:]) / block.seconds
                block.overlap = np.clip(
                    twice / (first * second), 0, 1 / max(first, second)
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
                overhead, *found = runtimes.take_turns(runners, _ROUNDS, _SECONDS).min(
                    axis=0
                )
                times.update(zip(jobs, np.array(found) - overhead, strict=True))
                bar.advance(len(jobs))
        return times

    def _shapes(self, node: Node, keep: Keep) -> list[list[int]]:
        structure, shapes = self._structure, []
        for tensor in node.inputs:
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
        structure, parts = self._structure, [self._shapes(block.nodes[0], keep)]
        for node in block.nodes:
            facts = structure.facts[node]
            sizes = [
                structure.kept_shape(variable, keep) for variable in facts.variables
            ]
            strides = getattr(node.op, "strides", None)
            parts.append([type(node.op), facts.activation, strides, sizes])  # type: ignore[list-item]
        return repr(parts)

    def _job(self, block: _Block, keep: Keep) -> Job:
        network, first = self._structure.network, block.nodes[0]
        copies = [
            rebuild.narrow_call(self._structure, keep, node) for node in block.nodes
        ]
        rng = np.random.default_rng(0)
        inputs = [
            np.resize(rng.random(1009, np.float32), shape).astype(
                network.specs[tensor].dtype
            )
            for tensor, shape in zip(
                first.inputs, self._shapes(first, keep), strict=True
            )
        ]

        def run(xs: Any) -> Any:
            for node in copies:
                xs = node(xs, as_it_is=True)
            return xs

        run([keras.KerasTensor(x.shape, x.dtype.name) for x in inputs])  # Builds them.
        return Job(
            run, [v for n in copies for v in getattr(n.op, "variables", ())], inputs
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
