"""Notices data that is plainly not scaled the way the model was trained."""

from collections.abc import Sequence

import numpy as np

from unitprune.graph.examples import Chunk
from unitprune.graph.steps import Node
from unitprune.graph.structure import Structure
from unitprune.methods.distance import Output, as_array

_FEWEST_EXAMPLES = 16
_MOST_EXAMPLES = 64
# How far the spread may be from batch norm's, if all its units are off alike. A
# frozen layer was often trained on other data, and gets more room.
_MOST_RATIO, _MOST_RATIO_IF_FROZEN, _MOST_RATIO_EVER = 1.7, 3.5, 20
# If the means are off too, in standard deviations, a smaller ratio is plain enough.
_MOST_SHIFT, _MOST_RATIO_IF_SHIFTED = 0.4, 1.4
# Between the logits of the two likeliest classes.
_LARGEST_MARGIN = 45
_LARGEST_SCALED_PIXEL = 20


def require_finite(sample: Chunk) -> None:
    """Refuses NaN and infinity in the inputs."""
    for x in sample.inputs:
        if x.dtype.kind == "f" and not np.isfinite([x.min(), x.max()]).all():
            raise ValueError(
                "The data has values that are not finite (NaN or infinity). Remove "
                "those examples, or fill in the values as was done for training."
            )


def require_plausible(
    structure: Structure, sample: Chunk, outputs: Sequence[Output]
) -> None:
    """Refuses data that is far from batch norm's statistics, or all looks alike."""
    offsets = [
        facts.offset.variable for facts in structure.facts.values() if facts.offset
    ]
    untrained = offsets and not any(as_array(offset).any() for offset in offsets)
    if untrained or sample.size < _FEWEST_EXAMPLES:
        return
    network = structure.network
    inputs = sample.part(
        0, max(_FEWEST_EXAMPLES, min(_MOST_EXAMPLES, 2 * network.chunk_size()))
    ).inputs
    norms = [node for node in network.nodes if structure.facts[node].norm][:1]
    values = network.run(
        network.feed(inputs), [*network.outputs, *(n.inputs[0] for n in norms)]
    )
    problem = (
        _norm_problem(structure, norms[0], as_array(values[-1])) if norms else None
    )
    if not problem and all(map(_is_constant, outputs, values)):
        problem = "the model predicts the same for every example"
    # A large linear output could be a regression, unless it comes from raw pixels.
    pixels = inputs[0].ndim == 4 and inputs[0].max() > _LARGEST_SCALED_PIXEL
    if not problem and (
        outputs[0].kind == "softmax" or (pixels and outputs[0].is_multiclass)
    ):
        second, first = np.sort(as_array(outputs[0].scores(values[0]))).T[-2:]
        if np.median(first - second) > _LARGEST_MARGIN:
            problem = "the model's predictions are saturated"
    if problem:
        ranges = " and ".join(
            f"{x.min():.3g} to {x.max():.3g}" for x in inputs if x.dtype.kind != "U"
        )
        raise ValueError(
            f"The data seems to be scaled wrongly: {problem}. Its values run from "
            f"{ranges}. Preprocess it exactly as for training; the usual slip is "
            "pixels from 0 to 255 for a model that takes 0 to 1 or -1 to 1, or the "
            "reverse. If the data is right, pass `check_scaling=False` "
            "(--nocheck_scaling)."
        )


def _norm_problem(structure: Structure, node: Node, x: np.ndarray) -> str | None:
    norm, offset = structure.facts[node].norm, structure.facts[node].offset
    if norm is None or offset is None:
        return None
    stored = as_array(norm.variance)
    rows = np.moveaxis(x, offset.axis, -1).reshape(-1, len(stored))
    usable = (stored > 1e-4 * stored.mean()) & (stored != 1)  # 1: never updated.
    if not usable.any():
        return None
    expected = np.log(stored[usable]) / 2
    gaps = np.log(rows.var(axis=0)[usable] + 1e-30) / 2 - expected
    gap = float(np.median(gaps))
    # A wrong scale moves all units alike. Statistics that are merely stale do not.
    alike = _scatter(gaps) < 0.5 * _scatter(expected)
    shifts = np.square(rows.mean(axis=0) - as_array(norm.mean))[usable] / stored[usable]
    most = _MOST_RATIO_IF_SHIFTED if shifts.mean() > _MOST_SHIFT**2 else _MOST_RATIO
    most = most if node.op.trainable else _MOST_RATIO_IF_FROZEN
    if abs(gap) < np.log(most if alike else _MOST_RATIO_EVER):
        return None
    return (
        f"the activations at {node.path!r} spread {np.exp(gap):.3g} times as widely as "
        "they did in training"
    )


def _scatter(values: np.ndarray) -> float:
    return float(np.median(np.abs(values - np.median(values))))


def _is_constant(output: Output, values: np.ndarray) -> bool:
    scores = as_array(output.scores(values))
    if not output.is_multiclass:
        return bool(np.ptp(scores, axis=0).max() <= 1e-4 * np.abs(scores).max())
    if np.ptp(scores.argmax(axis=-1), axis=0).any():
        return False
    # One class may rightly dominate, but then the scores still move.
    scores = scores - scores.mean(axis=-1, keepdims=True)
    return bool(scores.std(axis=0).mean() <= 0.1 * scores.mean(axis=0).std())
