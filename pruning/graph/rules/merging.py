"""Sums, which tie their operands' units together."""

from typing import Any

import keras
import numpy as np

from unitprune.graph.flow import Flow, Role
from unitprune.graph.network import Ref
from unitprune.graph.rules.registry import rule


@rule(keras.layers.Add, "ops.Add")
def add(op: Any, flow: Flow) -> None:
    args, kwargs = flow.node.arguments
    operands = keras.tree.flatten((args, [v for k, v in kwargs.items() if k != "mask"]))
    count = sum(isinstance(x, Ref) for x in operands)
    shape = flow.output_shape
    if any(len(flow.input_shape(index)) != len(shape) for index in range(count)):
        flow.obstacle = "adds tensors of different ranks"
        return
    # A width of 1 is broadcast over the units, and is not tied to them.
    wide = [
        units
        for units in map(flow.incoming, range(count))
        if units is not None and len(units.ids) == shape[units.axis]
    ]
    constants = [x for x in operands if not isinstance(x, Ref)]
    if len(constants) > 1 or any(np.prod(np.shape(x)) > 1 for x in constants):
        flow.obstacle = "adds a constant array"
        return
    flow.facts.role = Role.POINTWISE
    flow.facts.passes_shift = True
    if not wide:
        return
    axis, ids = wide[0].axis, wide[0].ids
    for index in range(count):
        if flow.input_shape(index)[axis] == len(ids):
            flow.tie(ids, flow.consume(axis, index))
    flow.obstacle = "broadcasts them"
    flow.emit(axis, ids)
