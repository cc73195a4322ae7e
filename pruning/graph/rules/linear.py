"""Dense and Conv2D: the layers that consume units and produce new ones."""

from typing import Any

import keras

from unitprune.graph.flow import Flow, Linear, Offset, Role, channel_axis
from unitprune.graph.rules import activation, fixed
from unitprune.graph.rules.registry import rule


@rule(keras.layers.Dense)
def dense(layer: keras.layers.Dense, flow: Flow) -> None:
    if _is_plain(layer, flow):
        _declare(layer, flow, "units", -1, product=keras.ops.matmul, kind="dense")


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
            kind="conv",
            padded=layer.padding != "valid" and max(layer.kernel_size) > 1,
        )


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
