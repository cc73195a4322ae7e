"""Concatenating, stacking, splitting, slicing, padding and repeating."""

import itertools
from typing import Any

import keras
import numpy as np

from unitprune.graph.execution.nodes import Arguments, Ref
from unitprune.graph.groups.flow import Flow, Live, Role, axes_of
from unitprune.graph.groups.linear import Ids
from unitprune.graph.groups.rules import elementwise
from unitprune.graph.groups.rules.registry import rule
from unitprune.utils import checks


def _count(live: Live, ids: Ids) -> int:
    return int(live(ids).sum())


def _side_by_side(flow: Flow) -> tuple[int, list[Ids]] | None:
    """The axis of the units, and each operand's units along it."""
    given = elementwise.operands(flow)
    flow.facts.role, flow.obstacle = Role.OTHER, "joins them with a constant"
    if not all(isinstance(x, Ref) for x in given):
        return None
    indices = list(map(flow.index, given))
    first = next(filter(None, map(flow.incoming, indices)), None)
    if first is None:
        return None
    return first.axis, [flow.consume(first.axis, index) for index in indices]


@rule(keras.layers.Concatenate, "ops.Concatenate")
def concatenate(op: Any, flow: Flow) -> None:
    if found := _side_by_side(flow):
        axis, runs = found
        if axis == op.axis % len(flow.output_shape):
            return flow.emit(axis, np.concatenate(runs))
        for run in runs:
            flow.tie(runs[0], run)
        flow.emit(axis, runs[0])


@rule("ops.Stack")
def stack(op: Any, flow: Flow) -> None:
    if found := _side_by_side(flow):
        axis, runs = found
        for run in runs:
            flow.tie(runs[0], run)
        flow.emit(axis + (op.axis % len(flow.output_shape) <= axis), runs[0])


@rule("ops.Split", "ops.Unstack")
def split(op: Any, flow: Flow) -> None:
    flow.facts.role, flow.obstacle = Role.OTHER, "makes a tensor of each"
    units, axis = flow.incoming(), op.axis % len(flow.input_shape())
    drops = len(flow.output_shape) < len(flow.input_shape())
    if units is None or (drops and axis == units.axis):
        return
    ids, outputs = flow.consume(units.axis), flow.node.outputs
    runs = [ids] * len(outputs)
    if axis == units.axis:
        ends = list(
            itertools.accumulate(flow.network.specs[t].shape[axis] for t in outputs)
        )[:-1]
        runs = np.split(ids, ends)
        flow.setting(
            "indices_or_sections",
            lambda live: [_count(live, ids[:end]) for end in ends],
        )
    for tensor, run in zip(outputs, runs, strict=True):
        flow.emit(units.axis - (drops and axis < units.axis), run, tensor)


def _bounds(live: Live, ids: Ids, part: slice) -> slice:
    """Where a slice of some units lies, once others have gone."""
    start, stop, _ = part.indices(len(ids))
    return slice(_count(live, ids[:start]), _count(live, ids[:stop]))


@rule("ops.GetItem")
def get_item(op: Any, flow: Flow) -> None:
    (x, key), units = flow.node.arguments[0], flow.incoming()
    keys = list(key) if isinstance(key, tuple) else [key]
    flow.facts.role, flow.obstacle = Role.OTHER, "picks them by index, or with a step"
    plain = all(
        k is None or k is ... or isinstance(k, slice) or checks.is_integer(k)
        for k in keys
    )
    if units is None or not plain:
        return
    rest = [slice(None)] * (
        len(flow.input_shape()) - sum(k is not None and k is not ... for k in keys)
    )
    gap = keys.index(...) if ... in keys else len(keys)
    keys[gap : gap + 1] = rest
    place = [i for i, k in enumerate(keys) if k is not None][units.axis]
    if not isinstance(part := keys[place], slice) or part.step not in (None, 1):
        return
    ids = flow.consume(units.axis)
    flow.emit(sum(not checks.is_integer(k) for k in keys[:place]), ids[part])
    if part != slice(None):
        flow.facts.rewrite = lambda live: (
            (x, (*keys[:place], _bounds(live, ids, part), *keys[place + 1 :])),
            {},
        )


@rule("ops.Slice")
def window(op: Any, flow: Flow) -> None:
    (x, starts), units = flow.node.arguments[0], flow.incoming()
    flow.facts.role, flow.obstacle = Role.OTHER, "slices at a place that it computes"
    if units is None or len(flow.node.inputs) > 1:
        return
    axis, ids = units.axis, flow.consume(units.axis)
    part = slice(int(starts[axis]), int(starts[axis]) + flow.output_shape[axis])
    flow.emit(axis, ids[part])
    flow.setting(
        "shape", lambda live: replaced(op.shape, axis, _count(live, ids[part]))
    )

    def rewrite(live: Live) -> Arguments:
        return (x, replaced(starts, axis, _bounds(live, ids, part).start)), {}

    flow.facts.rewrite = rewrite


def replaced(values: Any, index: int, value: Any) -> tuple[Any, ...]:
    """A copy of a shape with one entry changed."""
    changed = list(values)
    changed[index] = value
    return tuple(changed)


@rule("ops.Pad")
def pad(op: Any, flow: Flow) -> None:
    units, rank = flow.incoming(), len(flow.output_shape)
    widths = np.broadcast_to(op.pad_width, (rank, 2)).tolist()
    flow.facts.role, flow.obstacle = Role.OTHER, "pads them with copies"
    if units is None or (any(widths[units.axis]) and op.mode != "constant"):
        return
    before, after = map(flow.new, widths[units.axis])
    flow.emit(units.axis, np.concatenate([before, flow.consume(units.axis), after]))
    flow.setting(
        "pad_width",
        lambda live: replaced(
            map(tuple, widths), units.axis, (_count(live, before), _count(live, after))
        ),
    )


@rule("ops.Repeat", "ops.Tile", "ops.Flip", "ops.Roll", "ops.Cumsum")
def along_axis(op: Any, flow: Flow) -> None:
    """Each of these leaves the units alone, unless it works along their axis."""
    units, name = flow.incoming(), type(op).__name__
    before, after = flow.input_shape(), flow.output_shape
    flow.facts.role, flow.obstacle = Role.OTHER, "works across them"
    if units is None or len(before) != len(after):
        return
    axis, ids = units.axis, units.ids
    copies = after[axis] // before[axis]
    if name == "Tile":
        ids = np.tile(ids, copies)
    elif axis in axes_of(op.axis, len(before)):
        if name == "Flip":
            ids = ids[::-1]
        elif name == "Repeat" and checks.is_integer(op.repeats):
            ids = ids.repeat(copies)
        else:
            return
    flow.consume(axis)
    flow.emit(axis, ids)


@rule("ops.Take")
def take(op: Any, flow: Flow) -> None:
    units, rank = flow.incoming(), len(flow.input_shape())
    flow.facts.role, flow.obstacle = Role.OTHER, "picks them by index"
    is_first = flow.node.arguments[0][0] == Ref(flow.node.inputs[0])
    if (
        units
        and is_first is True
        and op.axis is not None
        and op.axis % rank != units.axis
    ):
        moved = units.axis if units.axis < op.axis % rank else units.axis - rank
        flow.emit(moved, flow.consume(units.axis))
