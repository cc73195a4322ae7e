"""A faster way to run a convolution that has a group for each channel.

keras-hub and ConvNeXt write depthwise convolutions so, and on a CPU TensorFlow's
grouped kernel takes many times as long as its depthwise one.
"""

from collections.abc import Callable
from typing import Any

import keras

from unitprune.backend.tensors import Tensor


def faster_op(layer: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    """What can stand for a layer's `convolution_op`, if it is such a layer."""
    if type(layer) is not keras.layers.Conv2D or not layer.built or layer.groups == 1:
        return None
    *window, inputs, outputs = layer.kernel.shape
    if (
        inputs > 1
        or len(set(layer.strides)) > 1
        or layer.data_format != "channels_last"
    ):
        return None

    def run(x: Tensor, kernel: Tensor) -> Tensor:
        kernel = keras.ops.reshape(
            kernel, (*window, layer.groups, outputs // layer.groups)
        )
        settings = layer.strides, layer.padding, layer.data_format, layer.dilation_rate
        return keras.ops.depthwise_conv(x, kernel, *settings)

    return run
