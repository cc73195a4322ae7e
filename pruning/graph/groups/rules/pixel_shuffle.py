"""`depth_to_space` and `space_to_depth`, as operations or inside a user's layer."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from unitprune.graph.groups.flow import Flow
from unitprune.graph.groups.rules.axes import replaced
from unitprune.graph.groups.rules.registry import rule
from unitprune.graph.tracing.decomposition import channel_axis


@rule("ops.DepthToSpace", "ops.SpaceToDepth")
def pixel_shuffle(op: Any, flow: Flow) -> None:
    _declare(flow, channel_axis(op), op.block_size, op)


def _declare(flow: Flow, axis: int, block: int, shuffle: Callable[[Any], Any]) -> None:
    """Ties all the input channels that end in one output channel.

    A shuffle of numbered channels shows which those are. With channels first, the
    backends order them differently.
    """
    flow.role("routing", passes_shift=True)
    units = flow.incoming()
    if units is None or units.axis != axis % 4:
        flow.obstacle("works along another axis")
        return
    ids = flow.consume(axis)
    numbers = np.tile(np.arange(len(ids), dtype="float32"), (1, block, block, 1))
    moved = shuffle(keras.ops.convert_to_tensor(np.moveaxis(numbers, -1, axis)))
    channels = np.moveaxis(keras.ops.convert_to_numpy(moved), axis, -1).astype(int)
    sources = ids[channels.reshape(-1, channels.shape[-1])]
    flow.tie(np.tile(sources[0], len(sources)), sources.ravel())
    flow.emit(axis, sources[0])


def recognize(layer: Any, flow: Flow) -> None:
    """Follows a `Lambda` or a user's layer that is a pixel shuffle, channels last.

    Super-resolution models write it with `tf.nn.depth_to_space`, or with reshapes.
    It must equal Keras's operation at its own width, and at a narrower one.
    """
    if flow.input_count != 1 or flow.output_count != 1 or flow.incoming() is None:
        return
    before, after = flow.input_shape(), flow.output_shape()
    if not len(before) == len(after) == 4 or None in (*before, *after):
        return
    small, large = sorted((before[1], after[1]))
    block = large // max(1, small)
    grows = after[1] > before[1]
    step = block**2 if grows else 1
    if block < 2 or before[-1] % step or getattr(layer, "variables", None):
        return
    operation = keras.ops.depth_to_space if grows else keras.ops.space_to_depth

    def shuffle(x: Any) -> Any:
        return operation(x, block)

    shapes = before, replaced(before, -1, max(step, before[-1] - step))
    if all(_computes(layer, flow, shuffle, shape) for shape in shapes):
        _declare(flow, -1, block, shuffle)


def _computes(
    layer: Any, flow: Flow, function: Callable[[Any], Any], shape: tuple[int, ...]
) -> bool:
    """Whether a layer gives a function's values, and declares their shape."""
    # Whole numbers, which half precision holds exactly.
    x = np.random.default_rng(0).integers(-200, 200, shape).astype("float32")
    try:
        expected = keras.ops.convert_to_numpy(function(keras.ops.convert_to_tensor(x)))
        found = keras.ops.convert_to_numpy(flow.run(x)[0])
        declared = layer.compute_output_spec(keras.KerasTensor(shape))
    except Exception:  # A user's layer can raise anything.
        return False
    return declared.shape[-1] == expected.shape[-1] and np.array_equal(found, expected)
