"""Arithmetic on each value: it ties the units of its operands together."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from unitprune.backend.tensors import to_numpy
from unitprune.graph.groups.flow import Arguments, Flow, Ids, Live
from unitprune.graph.groups.rules.registry import layers, ops, rule

_UNARY = """Abs Absolute Arccos Arcsin Arctan Cast Ceil Clip Copy Cos Cosh Erf Exp
    Expm1 Floor Log Log10 Log1p Log2 NanToNum Negative OnesLike Reciprocal Round Rsqrt
    Sign Sin Sinh Sqrt Square StopGradient Tan Threshold ZerosLike LogicalNot"""
_BINARY = """Subtract Divide TrueDivide DivideNoNan Maximum Minimum Power Mod
    Where Greater GreaterEqual Less LessEqual Equal NotEqual LogicalAnd LogicalOr"""


def operands(flow: Flow) -> list[Any]:
    """A call's tensors and constants, without any mask."""
    args, kwargs = flow.arguments
    named = [x for key, x in kwargs.items() if key not in ("mask", "training")]
    found: list[Any] = []
    for x in (*args, *named):
        found += keras.tree.flatten(x) if _holds_tensor(flow, x) else [x]
    return [x for x in found if x is not None]


def _holds_tensor(flow: Flow, argument: Any) -> bool:
    return any(map(flow.is_tensor, keras.tree.flatten(argument)))


@rule(
    *layers("Average Maximum Minimum Subtract"),
    *ops(_UNARY),
    *ops(_BINARY),
    "layers.CustomScaleLayer",
)
def combine(op: Any, flow: Flow) -> None:
    """Operands broadcast from their last axis."""
    flow.role("pointwise")
    indices = [flow.index_of(x) for x in operands(flow) if flow.is_tensor(x)]
    if found := _output_units(flow, indices):
        axis, ids = found
        for index in indices:
            if _spans(flow.input_shape(index), axis, ids):
                flow.tie(ids, flow.consume(axis, index))
        flow.emit(axis, ids)
        _cut_constants(flow, axis, ids)
    flow.obstacle("broadcasts them")


def _output_units(flow: Flow, indices: list[int]) -> tuple[int, Ids] | None:
    """The first operand's units that are not broadcast, with their negative axis."""
    for index in indices:
        if units := flow.incoming(index):
            axis = units.axis - len(flow.input_shape(index))
            if len(units.ids) == flow.output_shape()[axis]:
                return axis, units.ids
    return None


def _spans(shape: Sequence[Any], axis: int, ids: Ids) -> bool:
    return len(shape) >= -axis and shape[axis] == len(ids)


def cut_constant(value: Any, axis: int, ids: Ids, live: Live) -> Any:
    """A constant without the removed units, if it has an entry for each."""
    if isinstance(value, str) or not _spans(np.shape(value), axis, ids):
        return value
    return np.compress(live(ids), keras.ops.convert_to_numpy(value), axis)


def constant_setting(flow: Flow, field: str, value: Any, axis: int, ids: Ids) -> None:
    """States that a config field is a list that may have an entry for each unit."""
    flow.setting(
        field, lambda live: cut_constant(to_numpy(value), axis, ids, live).tolist()
    )


def _cut_constants(flow: Flow, axis: int, ids: Ids) -> None:
    def rewrite(live: Live) -> Arguments:
        def cut(x: Any) -> Any:
            return x if _holds_tensor(flow, x) else cut_constant(x, axis, ids, live)

        args, kwargs = flow.arguments
        return tuple(map(cut, args)), {key: cut(x) for key, x in kwargs.items()}

    flow.rewrite(rewrite)


@rule(keras.layers.Add, "ops.Add")
def add(op: Any, flow: Flow) -> None:
    combine(op, flow)
    ranks = {len(flow.shape_of(x)) for x in operands(flow) if flow.is_tensor(x)}
    flow.role("pointwise", passes_shift=ranks == {len(flow.output_shape())})


@rule(keras.layers.Multiply, "ops.Multiply")
def multiply(op: Any, flow: Flow) -> None:
    combine(op, flow)
    flow.role("pointwise", multiplies=True)


@rule(keras.layers.Rescaling)
def rescaling(layer: keras.layers.Rescaling, flow: Flow) -> None:
    fields = [name for name in ("scale", "offset") if np.size(getattr(layer, name)) > 1]
    if fields and keras.config.image_data_format() == "channels_first":
        flow.obstacle("scales each channel, and they come first")
        return
    flow.carry("pointwise", axis=-1 if fields else None)
    if units := flow.outgoing():
        for name in fields:
            constant_setting(flow, name, getattr(layer, name), -1, units.ids)
