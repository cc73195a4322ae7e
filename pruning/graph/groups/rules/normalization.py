"""Normalisation layers."""

from collections.abc import Sequence
from typing import Any

import keras

from unitprune.backend.tensors import Tensor
from unitprune.graph.groups.flow import Flow
from unitprune.graph.groups.rules.axes import (
    axes_of,
)
from unitprune.graph.groups.rules.elementwise import constant_setting
from unitprune.graph.groups.rules.registry import rule


@rule(keras.layers.BatchNormalization)
def batch_norm(layer: keras.layers.BatchNormalization, flow: Flow) -> None:
    if getattr(layer, "renorm", False):
        flow.obstacle("uses batch renormalisation")
        return
    flow.role("pointwise")
    units = (flow.through(layer.axis),)
    flow.weight(layer.gamma, units)
    flow.weight(layer.beta, units)
    flow.weight(layer.moving_mean, units, masked=False)
    flow.weight(layer.moving_variance, units, masked=False)
    flow.batch_norm(
        layer.axis,
        layer.moving_mean,
        layer.moving_variance,
        layer.gamma,
        layer.beta,
        layer.epsilon,
    )


def _normalizes(
    flow: Flow, axes: list[int], weights: Sequence[Any] = (), reference: Any = None
) -> None:
    """Declares a layer that normalises over some axes, with weights along those."""
    flow.carry()
    for weight in weights:
        if weight is not None:
            flow.weight(weight, [flow.consume(axis) for axis in sorted(axes)])
    units = flow.outgoing()
    if units is not None and units.axis in axes:
        flow.mixes(reference)


def _standardised(
    x: Tensor, live: Tensor, axes: Any, epsilon: float, centred: bool = True
) -> Tensor:
    """`x` over its standard deviation along some axes, among the live units."""
    live = keras.ops.broadcast_to(live, x.shape)

    def mean(values: Tensor) -> Tensor:
        total, count = (
            keras.ops.sum(v, tuple(axes), keepdims=True) for v in (values * live, live)
        )
        return total / count

    x = x - mean(x) if centred else x
    return x / keras.ops.sqrt(mean(keras.ops.square(x)) + epsilon)


def _affine(x: Tensor, axes: list[int], scale: Any, offset: Any) -> Tensor:
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    scale, offset = (
        default if w is None else keras.ops.reshape(keras.ops.cast(w, x.dtype), shape)
        for w, default in ((scale, 1), (offset, 0))
    )
    return x * scale + offset


@rule(keras.layers.LayerNormalization)
def layer_norm(layer: keras.layers.LayerNormalization, flow: Flow) -> None:
    if layer.rms_scaling:
        flow.obstacle("uses the deprecated `rms_scaling`. Use RMSNormalization")
        return
    axes = axes_of(layer.axis, len(flow.input_shape()))

    def reference(x: Tensor, live: Tensor) -> Tensor:
        x = _standardised(x, live, axes, layer.epsilon)
        return _affine(x, axes, layer.gamma, layer.beta)

    _normalizes(flow, axes, (layer.gamma, layer.beta), reference)


@rule(keras.layers.RMSNormalization)
def rms_norm(layer: keras.layers.RMSNormalization, flow: Flow) -> None:
    axes = axes_of(layer.axis, len(flow.input_shape()))

    def reference(x: Tensor, live: Tensor) -> Tensor:
        x = _standardised(x, live, axes, layer.epsilon, centred=False)
        return _affine(x, axes, layer.scale, None)

    _normalizes(flow, axes, (layer.scale,), reference)


@rule(keras.layers.UnitNormalization, "ops.Normalize")
def unit_norm(op: Any, flow: Flow) -> None:
    _normalizes(flow, axes_of(op.axis, len(flow.input_shape())))


@rule(keras.layers.GroupNormalization)
def group_norm(layer: keras.layers.GroupNormalization, flow: Flow) -> None:
    axis = layer.axis % len(flow.input_shape())
    units = flow.through(axis)
    flow.weight(layer.gamma, (units,))
    flow.weight(layer.beta, (units,))
    if layer.groups in (-1, len(units)):  # Each unit is normalised on its own.
        return flow.width("groups", units)
    # The groups stay equal, because all of them lose the same positions.
    flow.tie_blocks(units, layer.groups)
    if flow.is_masked:
        flow.lock(units, f"{flow.label} leaves padded steps out of its groups")

    def reference(x: Tensor, live: Tensor) -> Tensor:
        moved = [
            keras.ops.moveaxis(keras.ops.broadcast_to(v, x.shape), axis, 1)
            for v in (x, live)
        ]
        values, mask = (
            keras.ops.reshape(v, (x.shape[0], layer.groups, -1)) for v in moved
        )
        result = keras.ops.reshape(
            _standardised(values, mask, [2], layer.epsilon), moved[0].shape
        )
        return _affine(
            keras.ops.moveaxis(result, 1, axis), [axis], layer.gamma, layer.beta
        )

    if flow.outgoing() is not None:
        flow.mixes(reference)


@rule(keras.layers.Normalization)
def fixed_norm(layer: keras.layers.Normalization, flow: Flow) -> None:
    axes = sorted(axes_of(layer.axis or (), len(flow.input_shape())))
    flow.carry("pointwise")
    for weight in layer.weights:
        if len(weight.shape):
            flow.weight(weight, [flow.consume(axis) for axis in axes], masked=False)
    units = flow.outgoing()
    if units is None or units.axis not in axes or layer.weights:
        return
    axis = axes.index(units.axis) - len(axes)
    for name in ("mean", "variance"):
        constant_setting(flow, name, layer.get_config()[name], axis, units.ids)
