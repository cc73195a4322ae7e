"""The model and the scorer of the study. `study.gin` imports this file."""

import gin
import keras
import numpy as np
from keras import layers

import unitprune


@gin.configurable
def small_resnet(input_shape: tuple[int, ...], n_classes: int) -> keras.Model:
    """Two stages, each a strided convolution and a residual block."""

    def conv(x: keras.KerasTensor, width: int, stride: int = 1) -> keras.KerasTensor:
        x = layers.Conv2D(width, 3, stride, "same", use_bias=False)(x)
        return layers.BatchNormalization(momentum=0.9)(x)

    x = inputs = keras.Input(input_shape)
    for width in (16, 48):
        x = layers.ReLU()(conv(x, width, stride=2))
        x = layers.ReLU()(x + conv(layers.ReLU()(conv(x, width)), width))
    x = layers.GlobalAveragePooling2D()(x)
    return keras.Model(inputs, layers.Dense(n_classes)(x), name="small_resnet")


@unitprune.register_scorer
def weighted_variance(stats: unitprune.UnitStats) -> np.ndarray:
    """The squared output error if a unit is replaced by its mean."""
    return stats.variance * np.square(stats.outgoing).sum(axis=1)
