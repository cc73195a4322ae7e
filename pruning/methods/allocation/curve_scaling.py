"""Puts the errors of all edits on one scale: the distance at the model's output."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from unitprune.backend.tensors import Tensor
from unitprune.graph.execution.network import Call
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.blocks import Block
from unitprune.graph.groups.structure import Group, Keep, Structure
from unitprune.graph.surgery import mixing
from unitprune.graph.surgery.splits import Split
from unitprune.inputs.examples import Examples
from unitprune.methods.evaluation.probes import Probe
from unitprune.methods.repair import registry as repairs
from unitprune.methods.repair.registry import Repair
from unitprune.methods.scoring import low_rank
from unitprune.methods.scoring.low_rank import Spectrum
from unitprune.methods.scoring.obs import Curve
from unitprune.methods.statistics.cache import Statistics
from unitprune.methods.task.outputs import Output, differentiable
from unitprune.utils import progress

# The shares of a group's units that are removed to measure it.
WIDTH_LEVELS = (0.3, 0.65)
# The shares of a layer's weights that are left to measure its split.
RANK_LEVELS = (0.4,)
# A measurement below this share of the mean says nothing about the rest of its curve.
_FAINT = 1e-3


@dataclasses.dataclass(frozen=True)
class _Trial:
    """One group, layer or block, with its edit at a few sizes.

    Attributes:
        subject: Which.
        nodes: The first nodes that the edit changes.
        predicted: Its predicted error at each size, from 0.
        sizes: Those to measure at.
        call_at: For a size, what runs each node as if that edit were made.
    """

    subject: Any
    nodes: Sequence[Node]
    predicted: np.ndarray
    sizes: Sequence[int]
    call_at: Callable[[int], Call]


def measured_errors(
    statistics: Statistics,
    curves: Mapping[Group, Curve],
    spectra: Mapping[Node, Spectrum],
    blocks: Sequence[Block],
    examples: Examples,
) -> dict[Any, np.ndarray]:
    """Makes each edit alone, with a local repair, and scales its errors to match.

    Only the layers after an edit run for it. The `examples` must not be among those
    of the covariances, or a fit with too few rows would look perfect.

    Returns:
        For each group, product and block, its error at each size from 0.
    """
    structure = statistics.structure
    widths = [_width_trial(statistics, *pair) for pair in curves.items()]
    ranks = [_rank_trial(statistics, *pair) for pair in spectra.items()]
    depths = [_depth_trial(structure, block) for block in blocks]
    outputs = differentiable(statistics.collector.task.outputs)
    measured = _measure(structure, outputs, [*widths, *ranks, *depths], examples)
    errors = {x.subject: np.array([*measured[x.subject], 0]) for x in depths}
    for trials in (widths, ranks):
        scaled = rescale([(x.predicted, x.sizes, measured[x.subject]) for x in trials])
        errors.update(zip((x.subject for x in trials), scaled, strict=True))
    return errors


def rescale(
    curves: Sequence[tuple[np.ndarray, Sequence[int], Sequence[float]]],
) -> list[np.ndarray]:
    """Scales curves of errors through their measurements at some sizes.

    A measurement near zero says nothing about the rest of a curve, since dead or
    duplicated units went first. There the ratio of the other curves takes over.
    """
    if not curves:
        return []
    predicted = [errors[list(sizes)] for errors, sizes, _ in curves]
    measured = [np.maximum(values, 0) for *_, values in curves]
    faint_prediction, faint_measurement = (
        _FAINT * np.concatenate(side).mean() + 1e-30 for side in (predicted, measured)
    )
    scaled = []
    for (errors, sizes, _), ours, theirs in zip(
        curves, predicted, measured, strict=True
    ):
        ratios = np.log((theirs + faint_measurement) / (ours + faint_prediction))
        scale = np.exp(np.interp(np.arange(len(errors)), sizes, ratios))
        scaled.append(np.maximum.accumulate((errors * scale)[::-1])[::-1])
    return scaled


def _width_trial(statistics: Statistics, group: Group, curve: Curve) -> _Trial:
    structure = statistics.structure
    counts = {
        min(max(1, round(x * group.width)), group.width - 1) for x in WIDTH_LEVELS
    }
    mixers = [
        node
        for node in structure.network.nodes
        if structure.facts[node].mixes
        and any(
            group.holds(structure.units[tensor].ids).any()
            for tensor in (*node.inputs, *node.outputs)
            if tensor in structure.units
        )
    ]

    def call_at(width: int) -> Call:
        keep = structure.keep_all()
        keep[group.start + curve.order[: group.width - width]] = False
        repair = repairs.compute("refit", statistics, keep)
        return _repaired(structure, repair, keep, mixers)

    sizes = sorted(group.width - count for count in counts)
    nodes = [*mixers, *structure.consumers[group]]
    return _Trial(group, nodes, curve.errors[::-1], sizes, call_at)


def _rank_trial(statistics: Statistics, node: Node, spectrum: Spectrum) -> _Trial:
    structure = statistics.structure
    split = Split(structure, node)
    rows, columns = split.weights_per_rank
    even = rows * columns / (rows + columns)

    def call_at(rank: int) -> Call:
        kernel = split.kernel(spectrum.factors.truncated(rank))
        lost = structure.linear(node).kernel.numpy() - kernel
        shift = low_rank.mean_shift(statistics.covariances[node], lost)
        return _repaired(structure, Repair({node: kernel}, {node: shift}))

    sizes = sorted({max(1, round(level * even)) for level in RANK_LEVELS})
    return _Trial(node, [node], spectrum.errors, sizes, call_at)


def _depth_trial(structure: Structure, block: Block) -> _Trial:
    units = structure.units.get(block.shortcut)

    def call(node: Node, xs: list[Tensor]) -> list[Tensor]:
        if node is not block.join:
            return node(xs)
        # The branch leaves its mean, which the layers around it can take over.
        index = 1 - node.inputs.index(block.shortcut)
        rank = len(xs[index].shape)
        others = [a for a in range(rank) if a != (units.axis if units else rank - 1)]
        xs[index] = keras.ops.mean(xs[index], axis=others, keepdims=True)
        total = xs[0] + xs[1]
        return [structure.network.remask(node.outputs[0], total, xs[1 - index])]

    return _Trial(block, [block.join], np.zeros(2), [0], lambda _: call)


def _repaired(
    structure: Structure,
    repair: Repair,
    keep: Keep | None = None,
    mixers: Sequence[Node] = (),
) -> Call:
    kernels, shifts = (
        {node: keras.ops.convert_to_tensor(x) for node, x in part.items()}
        for part in repair
    )

    def call(node: Node, xs: list[Tensor]) -> list[Tensor]:
        if keep is not None and node in mixers:
            return [mixing.call_on_kept(structure, keep, node, xs, kernels.get(node))]
        return structure.call_with(node, xs, kernels, shifts)

    return call


def _measure(
    structure: Structure,
    outputs: Sequence[Output],
    trials: Sequence[_Trial],
    examples: Examples,
) -> dict[Any, list[float]]:
    chunks = examples.chunks(structure.network.chunk_size())
    probes = list(map(functools.partial(Probe, structure, outputs), chunks))
    places = {node: place for place, node in enumerate(structure.every_node)}
    found: dict[Any, list[float]] = {}
    with progress.if_slow("measuring edits", len(trials), "edit") as bar:
        # In the network's order, so that the layers before the edits run just once.
        for trial in sorted(
            trials, key=lambda x: min(map(places.__getitem__, x.nodes))
        ):
            for probe in probes:
                probe.start_before(trial.nodes)
            found[trial.subject] = [
                float(
                    np.concatenate([probe.distances(call) for probe in probes]).mean()
                )
                for call in map(trial.call_at, trial.sizes)
            ]
            bar.advance()
    return found
