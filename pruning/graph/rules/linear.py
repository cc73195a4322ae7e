"""Dense and Conv2D: the layers that consume units and produce new ones."""

import functools
from typing import Any

import keras
import numpy as np

from unitprune.graph.flow import Flow, Linear, Offset, Role, channel_axis
from unitprune.graph.rules import activation, fixed
from unitprune.graph.rules.registry import rule


@rule(keras.layers.Dense)
def dense(layer: keras.layers.Dense, flow: Flow) -> None:
    if _is_plain(layer, flow):
        _declare(
            layer,
            flow,
            "units",
            -1,
            product=keras.ops.matmul,
            patches=np.asarray,
            kind="dense",
        )


@rule(keras.layers.Conv2D)
def conv(layer: keras.layers.Conv2D, flow: Flow) -> None:
    if layer.groups > 1:
        flow.obstacle = "is a grouped convolution"
        fixed.convolution(layer, flow)
    elif _is_plain(layer, flow):
        _declare(
            layer,
            flow,
            "filters",
            channel_axis(layer),
            product=layer.convolution_op,
            patches=functools.partial(_patches, layer),
            kind="conv",
            padded=layer.padding != "valid" and max(layer.kernel_size) > 1,
        )


def _patches(layer: Any, x: np.ndarray) -> np.ndarray:
    """The windows that a convolution sees, without copying each one."""
    x = np.moveaxis(x, channel_axis(layer), -1)
    rank, strides, rates = x.ndim - 2, layer.strides, layer.dilation_rate
    spans = [
        (size - 1) * rate + 1
        for size, rate in zip(layer.kernel_size, rates, strict=True)
    ]
    if layer.padding == "same":
        # As in Keras, an odd zero goes after the image.
        totals = [
            max(span - 1 - (size - 1) % stride, 0)
            for size, span, stride in zip(x.shape[1:-1], spans, strides, strict=True)
        ]
        if any(totals):
            x = np.pad(x, [(0, 0), *((t // 2, t - t // 2) for t in totals), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(
        x, spans, tuple(range(1, rank + 1))
    )
    steps = (slice(None, None, step) for step in (1, *strides, *rates))
    return np.moveaxis(windows, rank + 1, -1)[tuple(steps)]


def _is_plain(layer: Any, flow: Flow) -> bool:
    if layer.quantization_mode:
        flow.obstacle = "is quantised"
    elif layer.lora_enabled:
        flow.obstacle = "has LoRA enabled"
    else:
        return True
    return False


def _declare(layer: Any, flow: Flow, width: str, axis: int, **linear: Any) -> None:
    inputs, outputs = flow.consume(axis), flow.produce(axis, width)
    flow.weight(layer.kernel, (inputs, outputs))
    flow.weight(layer.bias, (outputs,))
    flow.facts.role = Role.LINEAR
    flow.facts.linear = Linear(
        kernel=layer.kernel,
        bias=layer.bias,
        activation=layer.activation,
        axis=axis,
        **linear,
    )
    if layer.bias is not None:
        flow.facts.offset = Offset(layer.bias, axis, 1)
    activation.ends_with(layer.activation, flow)
