"""TensorFlow's fused kernels, which Keras passes over."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from unitprune.backend import keras_internals, sublayers
from unitprune.graph.execution import depthwise
from unitprune.training import updates

# At widths that this does not divide, oneDNN's batch norm is up to 20 times as slow.
VECTOR = 8


@contextlib.contextmanager
def fastest(model: keras.Model, synchronised: bool = False) -> Iterator[None]:
    """Within it, a trace of the model gets those kernels. The model stays as it is.

    Args:
        model: The model.
        synchronised: Whether batch norm spans the replicas, and is not fused.
    """
    with contextlib.ExitStack() as undo:
        for owner, name, value in _replacements(model, synchronised):
            undo.enter_context(keras_internals.patch(owner, **{name: value}))
        yield


def _replacements(
    model: keras.Model, synchronised: bool
) -> Iterator[tuple[object, str, Any]]:
    for _, layer in sublayers.walk(model):
        if type(layer) is keras.layers.BatchNormalization:
            if synchronised:
                yield layer, "synchronized", True
            else:
                yield layer, "call", functools.partial(_call, layer)
        elif faster := depthwise.faster_op(layer):
            yield layer, "convolution_op", faster
    if model.compiled and (step := updates.faster_step(model.optimizer)):
        yield model.optimizer, "update_step", step


def _call(
    layer: Any, inputs: tf.Tensor, training: Any = None, mask: Any = None
) -> tf.Tensor:
    fits = (
        len(inputs.shape) == 4 and layer.axis in (-1, 3) and inputs.dtype == tf.float32
    )
    if not fits or mask is not None or getattr(layer, "renorm", False):
        return type(layer).call(layer, inputs, training, mask)
    width, learns = inputs.shape[-1], bool(training and layer.trainable)
    stored = layer.moving_mean, layer.moving_variance
    extra = -width % VECTOR

    def padded(x: Any) -> tf.Tensor:
        return tf.pad(x, [(0, 0)] * (len(x.shape) - 1) + [(0, extra)]) if extra else x

    results = tf.raw_ops.FusedBatchNormV3(
        x=padded(inputs),
        scale=padded(layer.gamma.value if layer.scale else tf.ones(width)),
        offset=padded(layer.beta.value if layer.center else tf.zeros(width)),
        mean=[] if learns else padded(stored[0].value),
        variance=[] if learns else padded(stored[1].value),
        epsilon=layer.epsilon,
        is_training=learns,
    )
    outputs, mean, variance = (
        tf.slice(x, [0] * len(x.shape), [-1] * (len(x.shape) - 1) + [width])
        if extra
        else x
        for x in results[:3]
    )
    if learns:
        # The kernel reports the sample variance, and Keras keeps the plain one.
        count = tf.cast(tf.size(inputs) // width, tf.float32)
        for moving, new in zip(
            stored, (mean, variance * (count - 1) / count), strict=True
        ):
            moving.assign(moving * layer.momentum + new * (1 - layer.momentum))
    return outputs
