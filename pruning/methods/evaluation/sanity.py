"""Notices data that is plainly not scaled the way the model was trained."""

import numpy as np

from unitprune.backend.tensors import as_array
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.structure import Structure
from unitprune.inputs.examples import Chunk, Examples
from unitprune.methods.task.description import Task, run_in_chunks
from unitprune.methods.task.outputs import Output, differentiable, with_last_axis

FEWEST_EXAMPLES = 16
_MOST_EXAMPLES = 64
# The limits on the ratio between the activations' spread and the one that batch norm
# has stored. Lower limits catch more wrong scalings, and refuse more right ones.
_MOST_RATIO = 1.7  # If all units are off alike.
_MOST_RATIO_IF_SHIFTED = 1.4  # If their means are off too, by `_MOST_SHIFT`.
_MOST_RATIO_IF_FROZEN = 3.5  # A frozen layer was often trained on other data.
_MOST_RATIO_EVER = 20
_MOST_SHIFT = 0.4  # In standard deviations.
# Between the logits of the two likeliest classes.
_LARGEST_MARGIN = 45
# A sigmoid or tanh of anything larger rounds to its limit.
_SATURATING_INPUT = 16
_LARGEST_SCALED_PIXEL = 20
_LARGEST_PIXEL = 256
_FEWEST_PIXELS = 16
# Rescaled pixels must divide the loss by this much to prove the others wrong.
_PLAINLY_LOWER_LOSS = 4
_TINY_INPUT = 0.05


def require_finite(sample: Chunk) -> None:
    """Refuses NaN and infinity in the inputs."""
    for x in sample.inputs:
        if x.dtype.kind == "f" and not np.isfinite([x.min(), x.max()]).all():
            raise ValueError(
                "The data has values that are not finite (NaN or infinity). Remove "
                "those examples, or fill in the values as was done for training."
            )


def require_plausible(
    structure: Structure, task: Task, examples: Examples, what: str = "The data"
) -> None:
    """Refuses data on which the model plainly does not work as it did in training."""
    offsets = [
        facts.offset.variable for facts in structure.facts.values() if facts.offset
    ]
    untrained = offsets and not any(as_array(offset).any() for offset in offsets)
    size = int(np.clip(2 * task.network.chunk_size(), FEWEST_EXAMPLES, _MOST_EXAMPLES))
    chunk = examples.head(size)
    if untrained or not (problem := _problem(structure, task, chunk)):
        return
    ranges = " and ".join(
        f"{x.min():.3g} to {x.max():.3g}" for x in chunk.inputs if x.dtype.kind in "iuf"
    )
    raise ValueError(
        f"{what} seems to be scaled wrongly: {problem}. Its values run from "
        f"{ranges}. Preprocess it exactly as for training; the usual slip is "
        "pixels from 0 to 255 for a model that takes 0 to 1 or -1 to 1, or the "
        "reverse. If the data is right, pass `check_scaling=False` "
        "(--nocheck_scaling)."
    )


def _problem(structure: Structure, task: Task, chunk: Chunk) -> str | None:
    network, outputs = structure.network, differentiable(task.outputs)
    norms = [node for node in network.nodes if structure.facts[node].norm][:1]
    wanted = [*(output.tensor for output in outputs), *(n.inputs[0] for n in norms)]
    found = run_in_chunks(network, chunk, wanted)
    values = list(map(as_array, found))
    if not all(np.isfinite(x).all() for x in values):
        return "the model's outputs are not finite"
    is_enough = chunk.size >= FEWEST_EXAMPLES
    if is_enough and norms and (off := _norm_problem(structure, norms[0], values[-1])):
        return off
    pairs = list(zip(outputs, values, strict=False))
    if is_enough and pairs and all(_is_constant(*pair, chunk) for pair in pairs):
        return "the model predicts the same for every example"
    is_raw = _has_raw_pixels(chunk)
    if any(
        _is_saturated(*pair) for pair in pairs if is_raw or pair[0].kind == "softmax"
    ):
        return "the model's predictions are saturated"
    if is_raw and (node := _saturated_first_layer(structure, chunk)):
        return f"the activations of {node.path!r} are saturated"
    if is_raw and _fits_better_rescaled(task, chunk):
        return "the model fits the labels far better if the values are scaled down"
    return None


def _has_raw_pixels(chunk: Chunk) -> bool:
    """Whether the first input could be images, flat or not, from 0 to 255."""
    x = chunk.inputs[0]
    if x.dtype.kind != "f" or x[0].size < _FEWEST_PIXELS:
        return False
    is_large = x.max() > _LARGEST_SCALED_PIXEL
    return bool(is_large and (x.ndim == 4 or 0 <= x.min() <= x.max() < _LARGEST_PIXEL))


def _is_saturated(output: Output, values: np.ndarray) -> bool:
    if output.kind == "regression":
        return False
    scores = as_array(output.scores(values)) if output.classifies else values
    scores = with_last_axis(scores)
    if output.is_binary or output.picks_one:
        limit = _SATURATING_INPUT - 1 if output.kind == "sigmoid" else _LARGEST_MARGIN
        return bool(np.mean(np.abs(scores) > limit) > 0.9)
    # Large values of one sign could be a regression's, such as a box in pixels.
    could_be_logits = np.mean((scores.min(-1) < 0) & (scores.max(-1) > 0)) > 0.5
    if scores.shape[-1] == 1 or not (output.is_multiclass or could_be_logits):
        return False
    second, first = np.moveaxis(np.partition(scores, -2)[..., -2:], -1, 0)
    return bool(np.median(first - second) > _LARGEST_MARGIN)


def _saturated_first_layer(structure: Structure, chunk: Chunk) -> Node | None:
    network = structure.network
    node = next((n for n in network.nodes if structure.facts[n].linear), None)
    if node is None or structure.facts[node].activation not in ("sigmoid", "tanh"):
        return None
    (x,) = network.run(network.feed(chunk.part(0, 1).inputs), node.inputs[:1])
    size = np.median(np.abs(as_array(structure.linear(node).apply(x))))
    return node if size > _SATURATING_INPUT else None


def _fits_better_rescaled(task: Task, chunk: Chunk) -> bool:
    try:
        targets = task.targets(chunk)
    except ValueError:  # No labels, or ones that whatever needs them will refuse.
        return False

    def loss(x: np.ndarray) -> float:
        scaled = chunk._replace(inputs=[x, *chunk.inputs[1:]])
        values = run_in_chunks(task.network, scaled, task.network.outputs)
        return float(as_array(task.example_losses(targets, values)).mean())

    x = chunk.inputs[0]
    return 0 < _PLAINLY_LOWER_LOSS * min(loss(x / 255), loss(x / 127.5 - 1)) < loss(x)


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


def _is_constant(output: Output, values: np.ndarray, chunk: Chunk) -> bool:
    x, scores = chunk.inputs[0], with_last_axis(values)
    if output.classifies:
        scores = as_array(output.scores(values))
    # A regression's values may rightly vary little beside their differences, so an
    # unknown output is held to the test for classes only if the inputs are suspect.
    is_suspect = x.dtype.kind == "f" and (x.ndim == 4 or np.abs(x).max() < _TINY_INPUT)
    as_classes = output.is_multiclass or (output.kind == "unknown" and is_suspect)
    if not as_classes or scores.shape[-1] == 1:
        return bool(np.ptp(scores, axis=0).max() <= 1e-4 * np.abs(scores).max())
    if np.ptp(scores.argmax(axis=-1), axis=0).any():
        return False
    # One class may rightly dominate, but then the scores still move.
    centred = scores - scores.mean(axis=-1, keepdims=True)
    moving = centred if output.is_multiclass else scores
    return bool(moving.std(axis=0).mean() <= 0.1 * centred.mean(axis=0).std())
