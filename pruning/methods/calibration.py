"""Puts groups' error curves on one scale: the distance at the model's output."""

from collections.abc import Mapping, Sequence

import keras
import numpy as np

from unitprune import progress
from unitprune.graph.cursor import Cursor
from unitprune.graph.examples import Examples
from unitprune.graph.steps import Node
from unitprune.graph.structure import Group, Structure
from unitprune.methods import distance, refit
from unitprune.methods.covariance import Covariance
from unitprune.methods.elimination import Curve

# The shares of a group's units that are removed to measure it.
LEVELS = (0.3, 0.65)


def calibrate(
    structure: Structure,
    curves: Mapping[Group, Curve],
    covariances: Mapping[Node, Covariance],
    outputs: Sequence[distance.Output],
    examples: Examples,
) -> dict[Group, Curve]:
    """Prunes each group alone, repairs it locally, and scales its curve to match.

    Only the layers after a group run for it. The `examples` must not be among
    those of the covariances, or a fit with too few rows would look perfect.
    """
    network = structure.network
    chunks = list(examples.chunks(network.chunk_size()))
    references = [network.predict(c.inputs) for c in chunks]
    cursors = [Cursor(network, chunk.inputs) for chunk in chunks]
    places = {node: place for place, node in enumerate(structure.every_node)}
    scaled = {}
    with progress.if_slow("measuring groups", len(curves), "group") as bar:
        for group in sorted(curves, key=lambda g: places[structure.consumers[g][0]]):
            consumers, curve = structure.consumers[group], curves[group]
            tensors = network.unchanged(consumers)
            known = [dict(zip(tensors, c.get(tensors), strict=True)) for c in cursors]
            counts = sorted(
                {min(max(1, round(x * group.width)), group.width - 1) for x in LEVELS}
            )
            measured: list[float] = []
            for count in counts:
                keep = structure.keep_all()
                keep[group.start + curve.order[:count]] = False
                repair = refit.local_refit({n: covariances[n] for n in consumers}, keep)
                kernels, shifts = (
                    {node: keras.ops.convert_to_tensor(x) for node, x in part.items()}
                    for part in repair
                )
                gaps = [
                    distance.total_distance(
                        outputs,
                        reference,
                        refit.run_repaired(structure, cached, kernels, shifts),
                    )
                    for reference, cached in zip(references, known, strict=True)
                ]
                measured.append(
                    np.average(gaps, weights=[chunk.size for chunk in chunks])
                )
            scaled[group] = curve, counts, measured
            bar.advance()
    return _rescale({group: scaled[group] for group in curves})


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
