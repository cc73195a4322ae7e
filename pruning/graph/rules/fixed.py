"""Layers that lock their units, but whose cost is known."""

import math
from typing import Any

import keras

from unitprune.graph.flow import Flow, channel_axis
from unitprune.graph.rules.registry import rule

_layers = keras.layers


@rule(
    _layers.Conv1D,
    _layers.Conv3D,
    _layers.DepthwiseConv1D,
    _layers.DepthwiseConv2D,
    _layers.SeparableConv1D,
    _layers.SeparableConv2D,
)
def convolution(layer: Any, flow: Flow) -> None:
    _count(layer, flow, flow.output_shape)


@rule(_layers.Conv1DTranspose, _layers.Conv2DTranspose, _layers.Conv3DTranspose)
def transposed_convolution(layer: Any, flow: Flow) -> None:
    _count(layer, flow, flow.input_shape())


@rule(_layers.Embedding, _layers.LayerNormalization, _layers.Normalization)
def no_products(layer: Any, flow: Flow) -> None:
    flow.facts.macs = 0


def _count(layer: Any, flow: Flow, shape: tuple[Any, ...]) -> None:
    """Each kernel weight is used once at each position of `shape`."""
    if None not in shape:
        positions = math.prod(shape) // shape[channel_axis(layer)]
        kernels = [w.shape for w in layer.weights if len(w.shape) > 2]
        flow.facts.macs = positions * sum(map(math.prod, kernels))
