"""Concatenating, stacking, splitting, slicing, padding and repeating."""

import itertools
from typing import Any

import keras
import numpy as np

from unitprune.graph.groups.flow import Arguments, Flow, Ids, Live
from unitprune.graph.groups.rules import elementwise
from unitprune.graph.groups.rules.axes import (
    axes_of,
    kept_count,
    replaced,
)
from unitprune.graph.groups.rules.registry import rule
from unitprune.utils import checks


def _joined_units(flow: Flow) -> tuple[int, list[Ids]] | None:
    """The axis of the units, and each operand's units along it."""
    given = elementwise.operands(flow)
    flow.role("other")
    flow.obstacle("joins them with a constant")
    if not all(flow.is_tensor(x) for x in given):
        return None
    indices = list(map(flow.index_of, given))
    first = next(filter(None, map(flow.incoming, indices)), None)
    if first is None:
        return None
    return first.axis, [flow.consume(first.axis, index) for index in indices]


@rule(keras.layers.Concatenate, "ops.Concatenate")
def concatenate(op: Any, flow: Flow) -> None:
    if found := _joined_units(flow):
        axis, parts = found
        if axis == op.axis % len(flow.output_shape()):
            return flow.emit(axis, np.concatenate(parts))
        for part in parts:
            flow.tie(parts[0], part)
        flow.emit(axis, parts[0])


@rule("ops.Stack")
def stack(op: Any, flow: Flow) -> None:
    if found := _joined_units(flow):
        axis, parts = found
        for part in parts:
            flow.tie(parts[0], part)
        flow.emit(axis + (op.axis % len(flow.output_shape()) <= axis), parts[0])


@rule("ops.Split", "ops.Unstack")
def split(op: Any, flow: Flow) -> None:
    flow.role("other")
    flow.obstacle("makes a tensor of each")
    units, axis = flow.incoming(), op.axis % len(flow.input_shape())
    drops = len(flow.output_shape()) < len(flow.input_shape())
    if units is None or (drops and axis == units.axis):
        return
    ids = flow.consume(units.axis)
    parts = [ids] * flow.output_count
    if axis == units.axis:
        sizes = [flow.output_shape(index)[axis] for index in range(flow.output_count)]
        ends = list(itertools.accumulate(sizes[:-1]))
        parts = np.split(ids, ends)
        flow.setting(
            "indices_or_sections",
            lambda live: [kept_count(live, ids[:end]) for end in ends],
        )
    for index, part in enumerate(parts):
        flow.emit(units.axis - (drops and axis < units.axis), part, index)


def _bounds(live: Live, ids: Ids, part: slice) -> slice:
    """Where a slice of some units lies, once others have gone."""
    start, stop, _ = part.indices(len(ids))
    return slice(kept_count(live, ids[:start]), kept_count(live, ids[:stop]))


@rule("ops.GetItem")
def get_item(op: Any, flow: Flow) -> None:
    (x, key), _ = flow.arguments
    units = flow.incoming()
    flow.role("other")
    flow.obstacle("picks them by index, or with a step")
    keys = _key_for_each_axis(key, len(flow.input_shape()))
    if units is None or keys is None:
        return
    index = [i for i, each in enumerate(keys) if each is not None][units.axis]
    part = keys[index]
    if not isinstance(part, slice) or part.step not in (None, 1):
        return
    ids = flow.consume(units.axis)
    flow.emit(sum(not checks.is_integer(each) for each in keys[:index]), ids[part])
    if part != slice(None):
        flow.rewrite(
            lambda live: ((x, replaced(keys, index, _bounds(live, ids, part))), {})
        )


def _key_for_each_axis(key: Any, rank: int) -> list[Any] | None:
    """A subscript with full slices in place of `...`. None if it holds an array."""
    keys = list(key) if isinstance(key, tuple) else [key]
    given = [each for each in keys if each is not None and each is not ...]
    if not all(isinstance(each, slice) or checks.is_integer(each) for each in given):
        return None
    gap = keys.index(...) if ... in keys else len(keys)
    keys[gap : gap + 1] = [slice(None)] * (rank - len(given))
    return keys


@rule("ops.Slice")
def slice_op(op: Any, flow: Flow) -> None:
    (x, starts), units = flow.arguments[0], flow.incoming()
    flow.role("other")
    flow.obstacle("slices at a place that it computes")
    if units is None or flow.input_count > 1:
        return
    axis, ids = units.axis, flow.consume(units.axis)
    part = slice(int(starts[axis]), int(starts[axis]) + flow.output_shape()[axis])
    flow.emit(axis, ids[part])
    flow.setting(
        "shape", lambda live: replaced(op.shape, axis, kept_count(live, ids[part]))
    )

    def rewrite(live: Live) -> Arguments:
        return (x, replaced(starts, axis, _bounds(live, ids, part).start)), {}

    flow.rewrite(rewrite)


@rule("ops.Pad")
def pad(op: Any, flow: Flow) -> None:
    units, rank = flow.incoming(), len(flow.output_shape())
    widths = np.broadcast_to(op.pad_width, (rank, 2)).tolist()
    flow.role("other")
    flow.obstacle("pads them with copies")
    if units is None or (any(widths[units.axis]) and op.mode != "constant"):
        return
    before, after = map(flow.new, widths[units.axis])
    flow.emit(units.axis, np.concatenate([before, flow.consume(units.axis), after]))
    flow.setting(
        "pad_width",
        lambda live: replaced(
            map(tuple, widths),
            units.axis,
            (kept_count(live, before), kept_count(live, after)),
        ),
    )


@rule("ops.Repeat", "ops.Tile", "ops.Flip", "ops.Roll", "ops.Cumsum")
def along_axis(op: Any, flow: Flow) -> None:
    """Each of these leaves the units alone, unless it works along their axis."""
    units, name = flow.incoming(), type(op).__name__
    before, after = flow.input_shape(), flow.output_shape()
    flow.role("other")
    flow.obstacle("works across them")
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
    flow.role("other")
    flow.obstacle("picks them by index")
    (source, *_), _ = flow.arguments
    if units is None or op.axis is None or not flow.is_tensor(source):
        return
    if op.axis % rank != units.axis:
        # The axes of the indices replace the one that is taken from.
        moved = units.axis if units.axis < op.axis % rank else units.axis - rank
        flow.emit(moved, flow.consume(units.axis))
