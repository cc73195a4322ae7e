"""The CIFAR networks of He et al. 2016, "Deep Residual Learning"."""

import itertools
from collections.abc import Sequence
from typing import Any

import keras

# Blocks in each of the three stages, and whether the blocks have shortcuts.
RESNETS = {"plain_20": (3, False), "resnet_20": (3, True), "resnet_56": (9, True)}


def cifar_resnet(name: str, input_shape: Sequence[int], classes: int) -> keras.Model:
    """Builds one of `RESNETS`. A shortcut that changes shape is a projection."""
    blocks, residual = RESNETS[name]
    numbers = itertools.count(1)

    def conv(x: Any, width: int, stride: int, label: str, kernel: int = 3) -> Any:
        x = keras.layers.Conv2D(
            width,
            kernel,
            stride,
            padding="same",
            use_bias=False,
            kernel_initializer="he_normal",
            name=label,
        )(x)
        return keras.layers.BatchNormalization(momentum=0.9, name=f"{label}_bn")(x)

    def conv_relu(x: Any, width: int, stride: int, shortcut: Any = None) -> Any:
        label = f"conv_{next(numbers)}"
        x = conv(x, width, stride, label)
        if shortcut is not None:
            if shortcut.shape != x.shape:
                shortcut = conv(shortcut, width, 2, f"{label}_shortcut", kernel=1)
            x = keras.layers.Add(name=f"{label}_add")([x, shortcut])
        return keras.layers.Activation("relu", name=f"{label}_a")(x)

    inputs = keras.Input(input_shape, name="image")
    x = conv_relu(inputs, 16, 1)
    for stage, block in itertools.product(range(3), range(blocks)):
        width, stride = 16 * 2**stage, 2 if stage and not block else 1
        x = conv_relu(conv_relu(x, width, stride), width, 1, x if residual else None)
    x = keras.layers.GlobalAveragePooling2D(name="gap_1")(x)
    return keras.Model(
        inputs, keras.layers.Dense(classes, name="output_1")(x), name=name
    )
