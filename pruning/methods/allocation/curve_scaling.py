"""Puts groups' error curves on one scale: the distance at the model's output."""

from collections.abc import Mapping, Sequence

import keras
import numpy as np

from unitprune.backend.tensors import Tensor, as_array
from unitprune.graph.execution.cursor import Cursor
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.structure import Group, Structure
from unitprune.inputs.examples import Chunk, Examples
from unitprune.methods.repair import apply
from unitprune.methods.repair import registry as repairs
from unitprune.methods.scoring.obs import Curve
from unitprune.methods.statistics.cache import Statistics
from unitprune.methods.task import weighting
from unitprune.methods.task.outputs import Output, differentiable
from unitprune.utils import progress

# The shares of a group's units that are removed to measure it.
LEVELS = (0.3, 0.65)


def calibrate(
    statistics: Statistics,
    curves: Mapping[Group, Curve],
    examples: Examples,
) -> dict[Group, Curve]:
    """Prunes each group alone, repairs it locally, and scales its curve to match.

    Only the layers after a group run for it. The `examples` must not be among
    those of the covariances, or a fit with too few rows would look perfect.
    """
    structure, outputs = statistics.structure, statistics.collector.task.outputs
    network = structure.network
    probes = [
        _Probe(structure, differentiable(outputs), chunk)
        for chunk in examples.chunks(network.chunk_size())
    ]
    places = {node: place for place, node in enumerate(structure.every_node)}
    scaled = {}
    with progress.if_slow("measuring groups", len(curves), "group") as bar:
        for group in sorted(curves, key=lambda g: places[structure.consumers[g][0]]):
            consumers, curve = structure.consumers[group], curves[group]
            counts = sorted(
                {min(max(1, round(x * group.width)), group.width - 1) for x in LEVELS}
            )
            measured: list[float] = []
            for probe in probes:
                probe.start_before(consumers)
            for count in counts:
                keep = structure.keep_all()
                keep[group.start + curve.order[:count]] = False
                repair = repairs.compute("refit", statistics, keep)
                kernels, shifts = (
                    {node: keras.ops.convert_to_tensor(x) for node, x in part.items()}
                    for part in repair
                )
                distances = [probe.distances(kernels, shifts) for probe in probes]
                measured.append(float(np.concatenate(distances).mean()))
            scaled[group] = curve, counts, measured
            bar.advance()
    return _rescale({group: scaled[group] for group in curves})


class _Probe:
    """A chunk of examples, with the full model's outputs for them."""

    def __init__(
        self, structure: Structure, outputs: Sequence[Output], chunk: Chunk
    ) -> None:
        network = structure.network
        self._structure, self._outputs = structure, outputs
        self._tensors = [output.tensor for output in outputs]
        self._cursor = Cursor(network, chunk.inputs)
        self._references = network.run(network.feed(chunk.inputs), self._tensors)
        self._unpadded = list(
            map(self._cursor.unpadded, self._tensors, self._references)
        )
        self._known: dict[int, Tensor] = {}

    def start_before(self, nodes: Sequence[Node]) -> None:
        """Caches what a change of these nodes leaves as it is."""
        tensors = self._structure.network.unchanged(nodes)
        tensors += self._unaffected(nodes)
        self._known = dict(zip(tensors, self._cursor.get(tensors), strict=True))

    def _unaffected(self, nodes: Sequence[Node]) -> list[int]:
        network = self._structure.network
        changing = network.downstream(nodes)
        behind = (t for t in self._tensors if t not in network.outputs)
        return [t for t in behind if network.makers.get(t) not in changing]

    def distances(
        self, kernels: Mapping[Node, Tensor], shifts: Mapping[Node, Tensor]
    ) -> np.ndarray:
        """Each example's distance from the full model, after a local repair."""
        values = apply.run_repaired(
            self._structure, self._known, kernels, shifts, self._tensors
        )
        terms = zip(
            self._outputs, self._references, values, self._unpadded, strict=True
        )
        each = [
            as_array(weighting.example_means(output.distance(old, new), unpadded))
            for output, old, new, unpadded in terms
        ]
        return np.array(each, np.float64).sum(axis=0)


def _rescale(
    found: Mapping[Group, tuple[Curve, list[int], list[float]]],
) -> dict[Group, Curve]:
    """Scales each curve through its measurements.

    A measurement near zero says nothing about the rest of a curve, since dead or
    duplicated units went first. There the ratio of the other groups takes over.
    """
    pairs = [
        (curve.errors[counts], np.array(gaps)) for curve, counts, gaps in found.values()
    ]
    predicted, measured = (np.concatenate(side) for side in zip(*pairs, strict=True))
    faint = [1e-3 * side.mean() + 1e-30 for side in (predicted, measured)]
    scaled = {}
    for (group, (curve, counts, _)), (ours, theirs) in zip(
        found.items(), pairs, strict=True
    ):
        ratios = np.log((np.maximum(theirs, 0) + faint[1]) / (ours + faint[0]))
        scale = np.exp(np.interp(np.arange(group.width + 1), counts, ratios))
        scaled[group] = Curve(curve.order, np.maximum.accumulate(curve.errors * scale))
    return scaled
