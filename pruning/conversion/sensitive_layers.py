"""Finds the layers whose outputs 8 bits cannot hold."""

from collections.abc import Sequence

import keras
import numpy as np

from unitprune.backend.tensors import Tensor
from unitprune.conversion import equalization, input_norms, ranges
from unitprune.graph.execution.network import Network
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups import fusion
from unitprune.graph.groups.structure import Structure
from unitprune.graph.surgery import shrink
from unitprune.inputs.examples import Chunk
from unitprune.methods.evaluation.probes import Probe
from unitprune.methods.task.description import Task
from unitprune.methods.task.outputs import differentiable

_EXAMPLES = 16
_LEVELS = 255
# A layer is named if it does at least this share of the worst one's harm.
_MOST_NAMED, _LEAST_SHARE = 4, 0.1


def worst(structure: Structure, task: Task, sample: Chunk) -> list[str]:
    """Rounds each tensor alone, and names those that move the outputs most."""
    copy = shrink.copy(structure)
    equalization.equalize(copy, sample)
    network, (operators, _) = copy.network, fusion.operators(copy)
    # Each tensor that int8 rounds, with its name.
    normalized = input_norms.find(copy).by_input
    declared = keras.tree.flatten(network.root.declared)
    names = {
        t: declared[i].name for i, t in enumerate(network.inputs) if i not in normalized
    }
    names.update({x.outputs[0]: network.name(x.node) for x in operators})
    names = {t: name for t, name in names.items() if "float" in network.specs[t].dtype}
    spans = ranges.channel_ranges(copy, sample, names)
    outputs = differentiable(task.of_copy(copy).outputs)
    probe, harms = Probe(copy, outputs, sample.part(0, _EXAMPLES)), {}
    for tensor, (low, high) in spans.items():
        step = float(high.max() - low.min()) / _LEVELS or 1.0

        def call(
            node: Node, xs: list[Tensor], tensor: int = tensor, step: float = step
        ) -> list[Tensor]:
            if tensor in network.inputs:
                return node(_rounded(network, node.inputs, xs, tensor, step))
            return _rounded(network, node.outputs, node(xs), tensor, step)

        maker = network.makers.get(tensor)
        probe.start_before([maker] if maker else network.readers[tensor])
        harms[names[tensor]] = float(np.mean(probe.distances(call)))
    ranked = sorted(harms, key=harms.__getitem__, reverse=True)[:_MOST_NAMED]
    return [name for name in ranked if harms[name] >= _LEAST_SHARE * harms[ranked[0]]]


def _rounded(
    network: Network, tensors: Sequence[int], xs: list[Tensor], chosen: int, step: float
) -> list[Tensor]:
    return [
        network.remask(tensor, keras.ops.round(x / step) * step, x)
        if tensor == chosen
        else x
        for tensor, x in zip(tensors, xs, strict=True)
    ]
