"""Convolutions: plain, grouped, transposed, depthwise and separable."""

from typing import Any

import keras
import numpy as np

from unitprune.backend.tensors import Tensor
from unitprune.graph.groups.flow import Flow, Ids, Kernel
from unitprune.graph.groups.rules import activation, dense, lora
from unitprune.graph.groups.rules.axes import without
from unitprune.graph.groups.rules.registry import layers, rule
from unitprune.graph.tracing import decomposition
from unitprune.graph.tracing.decomposition import channel_axis


def _positions(layer: Any, shape: tuple[Any, ...]) -> tuple[Any, ...]:
    return without(shape, channel_axis(layer))


def _declare(
    layer: Any, flow: Flow, kernel: Any, inputs: Ids, outputs: Ids, **details: Any
) -> None:
    padded = layer.padding != "valid" and max(kernel.shape[:-2]) > 1
    details = {
        "padded": padded,
        "kind": "conv",
        "activation": layer.activation,
        **details,
    }
    dense.declare(
        flow, kernel, layer.bias, inputs, outputs, axis=channel_axis(layer), **details
    )


@rule(*layers("Conv#D"))
def conv(layer: Any, flow: Flow) -> None:
    axis, shape = channel_axis(layer), tuple(layer.kernel.shape)
    if layer.groups > 1 and shape[-2] == 1:
        inputs, outputs = _declare_depthwise(
            layer, flow, layer.kernel, layer.filters // layer.groups
        )
        lora.declare_kernel(layer, flow, (outputs,))
        flow.width("groups", inputs)
        flow.width("filters", outputs)
        return _declare_bias_and_activation(layer, flow, outputs)
    inputs, outputs = flow.consume(axis), flow.produce(axis, "filters")
    # Groups stay equal, because all of them lose the same positions.
    within = flow.tie_blocks(inputs, layer.groups)
    flow.tie_blocks(outputs, layer.groups)
    kernel = lora.declare_kernel(layer, flow, (within, outputs))
    flow.cost((*_positions(layer, flow.output_shape()), *shape), within, outputs)

    def product(x: Tensor, kernel: Tensor) -> Tensor:
        padding = layer.padding
        if padding == "causal":
            widths = [(0, 0)] * 3
            widths[1 + (axis == 1)] = layer.dilation_rate[0] * (shape[0] - 1), 0
            x, padding = keras.ops.pad(x, widths), "valid"
        return keras.ops.conv(
            x, kernel, layer.strides, padding, layer.data_format, layer.dilation_rate
        )

    grouped = layer.groups > 1
    kernel = _ungrouped(flow, kernel, layer.groups) if grouped else kernel
    _declare(
        layer,
        flow,
        kernel,
        inputs,
        outputs,
        product=product,
        fit="mean" if grouped else "any",
    )


def _ungrouped(flow: Flow, kernel: Kernel, groups: int) -> Kernel:
    """A grouped kernel as a full one, with zeros between different groups."""
    *window, size, outputs = kernel.shape
    own = np.arange(groups)[:, None, None] == np.arange(outputs) // (outputs // groups)
    mask = keras.ops.convert_to_tensor(own, kernel.dtype)
    shape = (*window, groups * size, outputs)
    return flow.view(
        kernel,
        shape,
        lambda x: keras.ops.reshape(keras.ops.expand_dims(x, -3) * mask, shape),
        lambda x: keras.ops.sum(
            keras.ops.reshape(x, (*window, groups, size, outputs)) * mask, -3
        ),
    )


@rule(*layers("Conv#DTranspose"))
def transposed(layer: Any, flow: Flow) -> None:
    axis, shape = channel_axis(layer), tuple(layer.kernel.shape)
    inputs, outputs = flow.consume(axis), flow.produce(axis, "filters")
    flow.weight(layer.kernel, (outputs, inputs))
    flow.cost((*_positions(layer, flow.input_shape()), *shape), inputs, outputs)

    def swap(x: Tensor) -> Tensor:
        return keras.ops.swapaxes(x, len(shape) - 2, len(shape) - 1)

    def product(x: Tensor, kernel: Tensor) -> Tensor:
        settings = (
            layer.padding,
            layer.output_padding,
            layer.data_format,
            layer.dilation_rate,
        )
        return keras.ops.conv_transpose(x, swap(kernel), list(layer.strides), *settings)

    kernel = flow.view(layer.kernel, (*shape[:-2], shape[-1], shape[-2]), swap, swap)
    _declare(layer, flow, kernel, inputs, outputs, product=product, padded=True)


def _declare_depthwise(
    layer: Any, flow: Flow, kernel: keras.Variable, copies: int
) -> tuple[Ids, Ids]:
    """Declares a depthwise convolution. Returns its input and output units."""
    axis, units = channel_axis(layer), flow.incoming()
    inputs = flow.consume(axis)
    outputs = inputs.repeat(copies) if copies > 1 else inputs
    if units is not None and units.ids is inputs:
        flow.emit(axis, outputs)
    flow.role("other")
    flow.cost((*_positions(layer, flow.output_shape()), *kernel.shape), inputs)
    return inputs, outputs


def _declare_bias_and_activation(layer: Any, flow: Flow, outputs: Ids) -> None:
    flow.weight(layer.bias, (outputs,))
    activation.ends_with(layer.activation, flow)


@rule(*layers("DepthwiseConv#D"))
def depthwise(layer: Any, flow: Flow) -> None:
    inputs, outputs = _declare_depthwise(
        layer, flow, layer.kernel, layer.depth_multiplier
    )
    flow.weight(layer.kernel, (inputs, None))
    _declare_bias_and_activation(layer, flow, outputs)


@rule(decomposition.Depthwise)
def separable_depthwise(piece: decomposition.Depthwise, flow: Flow) -> None:
    layer = piece.layer
    inputs, _ = _declare_depthwise(
        layer, flow, layer.depthwise_kernel, layer.depth_multiplier
    )
    flow.weight(layer.depthwise_kernel, (inputs, None))


@rule(decomposition.Pointwise)
def separable_pointwise(piece: decomposition.Pointwise, flow: Flow) -> None:
    layer, axis = piece.layer, channel_axis(piece.layer)
    inputs, outputs = flow.consume(axis), flow.produce(axis, "filters")
    flow.weight(layer.pointwise_kernel, (inputs, outputs))
    flow.cost((*flow.output_shape(), len(inputs)), inputs, outputs)
    _declare(
        layer, flow, layer.pointwise_kernel, inputs, outputs, product=piece.product
    )
