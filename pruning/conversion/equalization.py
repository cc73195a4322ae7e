"""Evens out the ranges of a tensor's channels, which share one scale in int8.

Between two layers with only ReLUs, pooling and sums, a unit can be scaled up in its
producers and down in its consumers with no change of the outputs (Nagel et al. 2019,
"Data-Free Quantization Through Weight Equalization and Bias Correction").
"""

import dataclasses
from collections.abc import Iterator

import keras
import numpy as np
import scipy.cluster.hierarchy

from unitprune.conversion import ranges
from unitprune.conversion.kernel_layers import KernelLayer
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups import fusion
from unitprune.graph.groups.facts import Role
from unitprune.graph.groups.fusion import Operator
from unitprune.graph.groups.structure import Structure
from unitprune.inputs.examples import Chunk

# A unit that the examples hardly woke may be larger on others, and be clipped.
_LARGEST_FACTOR = 32
_HOMOGENEOUS = (None, "linear", "relu", "leaky_relu", "prelu")
_SUMS = ("Add", "Subtract", "Average", "Concatenate")


@dataclasses.dataclass
class _Region:
    """Tensors whose units can be scaled together, and the layers at its borders."""

    tensors: set[int]
    producers: list[tuple[KernelLayer, int]] = dataclasses.field(default_factory=list)
    consumers: list[tuple[KernelLayer, int]] = dataclasses.field(default_factory=list)


def equalize(structure: Structure, sample: Chunk) -> None:
    """Changes a model's weights, and not what it computes."""
    regions = list(_regions(structure))
    if not regions:
        return
    tensors = {tensor for region in regions for tensor in region.tensors}
    found = ranges.channel_ranges(structure, sample, tensors)
    for region in regions:
        factors = _factors(structure, region, found)
        for layer, tensor in region.producers:
            layer.scale_outputs(factors[structure.units[tensor].ids])
        for layer, tensor in region.consumers:
            layer.scale_inputs(1 / factors[structure.units[tensor].ids])


def _factors(
    structure: Structure, region: _Region, found: dict[int, np.ndarray]
) -> np.ndarray:
    """A factor for each unit id. The widest unit keeps its range."""
    sizes, weights = np.zeros((2, structure.unit_count))
    for tensor in region.tensors:
        spans = np.abs(found[tensor]).max(axis=0)
        np.maximum.at(sizes, structure.units[tensor].ids, spans)
    for layer, tensor in region.consumers:
        if not layer.is_depthwise:
            np.maximum.at(weights, structure.units[tensor].ids, layer.input_ranges())
    is_live = sizes > 0
    if not is_live.any():
        return np.ones(structure.unit_count)
    factors = sizes.max() / np.where(is_live, sizes, sizes.max())
    if weights.any():
        # A consumer's weights for one output share a scale too, so the two sides meet
        # halfway (Xiao et al. 2023, "SmoothQuant"). Depthwise ones have no such cost.
        factors = np.sqrt(factors * weights)
        factors *= sizes.max() / max((factors * sizes).max(), 1e-30)
    return np.where(is_live, np.clip(factors, 1 / _LARGEST_FACTOR, _LARGEST_FACTOR), 1)


def _regions(structure: Structure) -> Iterator[_Region]:
    operators, outputs = fusion.operators(structure)
    network = structure.network
    joined = scipy.cluster.hierarchy.DisjointSet(range(len(network.specs)))
    fixed = {*network.inputs, *outputs}
    producers, consumers = [], []
    for operator in operators:
        ends = (*operator.inputs, *operator.outputs)
        passes = all(_is_homogeneous(structure, node) for node in operator.nodes)
        if layer := KernelLayer.of(structure, operator):
            consumers.append((layer, operator.inputs[0]))
            producers.append((layer, operator.outputs[0]))
            fixed.update(() if passes else operator.outputs)
        elif passes and _carries_scales(structure, operator):
            for tensor in ends:
                joined.merge(ends[0], tensor)
        else:
            fixed.update(ends)
    for tensors in dict.fromkeys(frozenset(joined.subset(x)) for _, x in consumers):
        if not tensors & fixed and all(_has_units_last(structure, x) for x in tensors):
            yield _Region(
                set(tensors),
                [pair for pair in producers if pair[1] in tensors],
                [pair for pair in consumers if pair[1] in tensors],
            )


def _is_homogeneous(structure: Structure, node: Node) -> bool:
    """Whether its activation, if any, commutes with a positive factor."""
    function = getattr(node.op, "activation", node.op)
    is_bounded = isinstance(function, keras.layers.ReLU) and (
        function.max_value is not None or function.threshold
    )
    return structure.facts[node].activation in _HOMOGENEOUS and not is_bounded


def _carries_scales(structure: Structure, operator: Operator) -> bool:
    """Whether it only moves, pools, rectifies or adds up tensors."""
    node, facts = operator.node, structure.facts[operator.node]
    if type(node.op).__name__ in _SUMS:
        return len(node.inputs) > 1
    is_activation = facts.role is Role.POINTWISE and facts.activation is not None
    return len(node.inputs) == 1 and (facts.role is Role.ROUTING or is_activation)


def _has_units_last(structure: Structure, tensor: int) -> bool:
    units, rank = (
        structure.units.get(tensor),
        len(structure.network.specs[tensor].shape),
    )
    return units is not None and units.axis == rank - 1
