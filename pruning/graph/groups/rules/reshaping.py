"""Reshaping, flattening and transposing."""

import math
from typing import Any

import keras
import numpy as np

from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.flow import Flow, Role, Units, axes_of
from unitprune.graph.groups.rules.joining import replaced
from unitprune.graph.groups.rules.registry import rule

_PRODUCTS = ("Einsum", "Matmul", "DotProductAttention")
_MOST_STEPS_TO_PRODUCT = 4


@rule(keras.layers.Flatten)
def flatten(layer: keras.layers.Flatten, flow: Flow) -> None:
    units, shape = flow.incoming(), flow.input_shape()
    if units is not None and layer.data_format == "channels_first":
        # This layer moves the channels to the end before it flattens.
        axis = len(shape) - 1 if units.axis == 1 else units.axis - 1
        units, shape = Units(axis, units.ids), (shape[0], *shape[2:], shape[1])
    _follow(flow, units, shape)


@rule(keras.layers.Reshape, "ops.Reshape")
def reshape(op: Any, flow: Flow) -> None:
    field = "target_shape" if isinstance(op, keras.Layer) else "newshape"
    target = keras.tree.flatten(getattr(op, field))
    _follow(flow, flow.incoming(), flow.input_shape())
    # A fixed batch size would not fit the shifts that a repair sends through.
    flow.facts.passes_shift &= isinstance(op, keras.Layer)
    if flow.output_shape[0] != flow.input_shape()[0] or (
        target[0] != -1 and field == "newshape"
    ):
        flow.facts.role, flow.facts.passes_shift = Role.OTHER, False
    if (units := flow.outgoing()) and target[
        axis := units.axis - len(flow.output_shape)
    ] != -1:
        flow.setting(
            field, lambda live: replaced(target, axis, int(live(units.ids).sum()))
        )


def _follow(flow: Flow, units: Units | None, before: tuple[Any, ...]) -> None:
    """Finds the axis that the units come to lie on.

    Where their axis is split, they lie on one of its parts, and all that share a
    place there are tied: the last part, or for attention the first, which is the heads.
    """
    after = flow.output_shape
    if None in (*before, *after):
        flow.obstacle = "reshapes a tensor of unknown size"
        return
    flow.facts.role, flow.facts.passes_shift = Role.ROUTING, True
    if units is None:
        return
    step, width = math.prod(before[units.axis + 1 :]), len(units.ids)
    steps = [math.prod(after[axis + 1 :]) for axis in range(len(after))]
    axes = [
        axis
        for axis in range(1, len(after))
        if after[axis] > 1
        and steps[axis] < step * width
        and steps[axis] * after[axis] > step
    ]
    if not axes:
        flow.obstacle = "leaves no axis for them"
        return
    axis = axes[0] if len(axes) > 1 and _leads_to_product(flow, flow.node) else axes[-1]
    period = math.lcm(step * width, steps[axis] * after[axis])
    flat = np.arange(0, period, math.gcd(step, steps[axis]))
    incoming = flow.incoming() or units
    sources, places = (
        flow.consume(incoming.axis)[flat // step % width],
        flat // steps[axis] % after[axis],
    )
    ids = np.empty(after[axis], int)
    ids[places] = sources
    flow.tie(ids[places], sources)
    flow.emit(axis, ids)


def _leads_to_product(flow: Flow, start: Node) -> bool:
    """Whether a product of two activations soon reads a node's output."""
    nodes = [start]
    for _ in range(_MOST_STEPS_TO_PRODUCT):
        readers = (r for n in nodes for t in n.outputs for r in flow.network.readers[t])
        nodes = [node for node in readers if not getattr(node.op, "weights", None)]
        if any(type(node.op).__name__ in _PRODUCTS for node in nodes):
            return True
    return False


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
    flow.facts.role, flow.obstacle = Role.ROUTING, "moves the batch axis"
    flow.facts.passes_shift = order[0] == 0
    if (units := flow.incoming()) and order[0] == 0:
        flow.emit(order.index(units.axis), flow.consume(units.axis))


@rule("ops.ExpandDims", "ops.Squeeze", keras.layers.RepeatVector)
def change_rank(op: Any, flow: Flow) -> None:
    ranks, units = (len(flow.input_shape()), len(flow.output_shape)), flow.incoming()
    extra = axes_of(getattr(op, "axis", 1), max(ranks))
    flow.facts.role, flow.obstacle = (
        Role.ROUTING,
        "changes their axis, or the batch axis",
    )
    if units is None or 0 in extra:
        return
    common = [axis for axis in range(max(ranks)) if axis not in extra]
    if ranks[1] > ranks[0]:
        flow.emit(common[units.axis], flow.consume(units.axis))
    elif units.axis in common:
        flow.emit(common.index(units.axis), flow.consume(units.axis))


@rule("ops.BroadcastTo")
def broadcast_to(op: Any, flow: Flow) -> None:
    flow.facts.role, flow.obstacle = Role.OTHER, "broadcasts them"
    if units := flow.incoming():
        axis = units.axis - len(flow.input_shape())
        if flow.output_shape[axis] == len(units.ids):
            flow.emit(axis, flow.consume(axis))
            flow.setting(
                "shape",
                lambda live: replaced(op.shape, axis, int(live(units.ids).sum())),
            )
