"""Reshaping, flattening and transposing."""

import math
from typing import Any

import keras
import numpy as np

from unitprune.graph.groups.flow import Flow
from unitprune.graph.groups.rules.axes import (
    axes_of,
    kept_count,
    replaced,
)
from unitprune.graph.groups.rules.registry import rule

_PRODUCTS = ("Einsum", "Matmul", "DotProductAttention")
_MOST_STEPS_TO_PRODUCT = 4


@rule(keras.layers.Flatten)
def flatten(layer: keras.layers.Flatten, flow: Flow) -> None:
    shape = flow.input_shape()
    order = list(range(len(shape)))
    if layer.data_format == "channels_first" and len(shape) > 1:
        order.append(order.pop(1))  # This layer first moves the channels to the end.
    if _has_known_size(flow):
        flow.role("routing", passes_shift=True)
        _follow(flow, order)


@rule(keras.layers.Reshape, "ops.Reshape")
def reshape(op: Any, flow: Flow) -> None:
    is_layer = isinstance(op, keras.Layer)
    field = "target_shape" if is_layer else "newshape"
    target = keras.tree.flatten(getattr(op, field))
    # A fixed batch size would not fit the shifts that a repair sends through.
    keeps_batch = flow.output_shape()[:1] == flow.input_shape()[:1]
    if not keeps_batch or not (is_layer or target[0] == -1):
        flow.role("other")
    elif _has_known_size(flow):
        flow.role("routing", passes_shift=is_layer)
    if _has_known_size(flow):
        _follow(flow, list(range(len(flow.input_shape()))))
    if units := flow.outgoing():
        axis = units.axis - len(flow.output_shape())
        if target[axis] != -1:
            flow.setting(
                field, lambda live: replaced(target, axis, kept_count(live, units.ids))
            )


def _has_known_size(flow: Flow) -> bool:
    flow.obstacle("reshapes a tensor of unknown size")
    return None not in (*flow.input_shape(), *flow.output_shape())


def _follow(flow: Flow, order: list[int]) -> None:
    """Finds the output axis of the units, where the input is read in this axis order.

    If their axis is split, they lie on one of its parts, and all that share an index
    there are tied. That is the last part, or for attention the first: the heads.
    """
    units, after = flow.incoming(), flow.output_shape()
    if units is None:
        return
    later_axes = order[order.index(units.axis) + 1 :]
    stride = math.prod(flow.input_shape()[axis] for axis in later_axes)
    strides = [math.prod(after[axis + 1 :]) for axis in range(len(after))]
    width = len(units.ids)
    overlapping = [
        axis
        for axis in range(1, len(after))
        if after[axis] > 1
        and strides[axis] < stride * width
        and strides[axis] * after[axis] > stride
    ]
    if not overlapping:
        flow.obstacle("leaves no axis for them")
        return
    is_attention = len(overlapping) > 1 and _leads_to_product(flow)
    axis = overlapping[0 if is_attention else -1]
    # Offsets into the flat tensor, over one period of both axes.
    period = math.lcm(stride * width, strides[axis] * after[axis])
    offsets = np.arange(0, period, math.gcd(stride, strides[axis]))
    sources = flow.consume(units.axis)[offsets // stride % width]
    targets = offsets // strides[axis] % after[axis]
    ids = np.empty(after[axis], int)
    ids[targets] = sources
    flow.tie(ids[targets], sources)
    flow.emit(axis, ids)


def _leads_to_product(flow: Flow) -> bool:
    """Whether a product of two activations soon reads the output."""
    following = flow.operations_after(_MOST_STEPS_TO_PRODUCT)
    return any(type(op).__name__ in _PRODUCTS for op in following)


@rule(keras.layers.Permute, "ops.Transpose", "ops.Swapaxes", "ops.Moveaxis")
def transpose(op: Any, flow: Flow) -> None:
    # The same moves on an array whose sizes are the numbers of its axes.
    numbered = np.empty(range(len(flow.input_shape())))
    if isinstance(op, keras.Layer):
        order = (0, *op.dims)
    elif hasattr(op, "axis1"):
        order = numbered.swapaxes(op.axis1, op.axis2).shape
    elif hasattr(op, "source"):
        order = np.moveaxis(numbered, op.source, op.destination).shape
    else:
        order = numbered.transpose(op.axes).shape
    flow.role("routing", passes_shift=order[0] == 0)
    flow.obstacle("moves the batch axis")
    if (units := flow.incoming()) and order[0] == 0:
        flow.emit(order.index(units.axis), flow.consume(units.axis))


@rule("ops.ExpandDims", "ops.Squeeze", keras.layers.RepeatVector)
def change_rank(op: Any, flow: Flow) -> None:
    ranks, units = (len(flow.input_shape()), len(flow.output_shape())), flow.incoming()
    extra = axes_of(getattr(op, "axis", 1), max(ranks))
    flow.role("routing")
    flow.obstacle("changes their axis, or the batch axis")
    if units is None or 0 in extra:
        return
    common = [axis for axis in range(max(ranks)) if axis not in extra]
    if ranks[1] > ranks[0]:
        flow.emit(common[units.axis], flow.consume(units.axis))
    elif units.axis in common:
        flow.emit(common.index(units.axis), flow.consume(units.axis))


@rule("ops.BroadcastTo")
def broadcast_to(op: Any, flow: Flow) -> None:
    flow.role("other")
    flow.obstacle("broadcasts them")
    units, before, after = flow.incoming(), flow.input_shape(), flow.output_shape()
    if units is not None:
        axis = units.axis - len(before)
        if after[axis] != len(units.ids):
            return
        ids = flow.consume(axis)
    elif before[-1:] == (1,) and len(after) > 1 and (after[-1] or 1) > 1:
        # Copies of one value can be as few as the units that they meet.
        axis, ids = -1, flow.new(after[-1])
    else:
        return
    flow.emit(axis, ids)
    flow.setting("shape", lambda live: replaced(op.shape, axis, kept_count(live, ids)))
