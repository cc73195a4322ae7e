"""TensorFlow's fused batch-norm and depthwise kernels, which Keras passes over."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from unitprune.graph import depthwise, parts


@contextlib.contextmanager
def fastest(model: keras.Model, synchronised: bool = False) -> Iterator[None]:
    """Within it, a trace of the model gets those kernels. The model stays as it is.

    Args:
        model: The model.
        synchronised: Whether batch norm spans the replicas, and is not fused.
    """
    originals = []
    for _, layer in parts.walk(model):
        changes: dict[str, Any] = {}
        if type(layer) is keras.layers.BatchNormalization:
            changes = (
                {"synchronized": True}
                if synchronised
                else {"call": functools.partial(_call, layer)}
            )
        elif faster := depthwise.faster_op(layer):
            changes = {"convolution_op": faster}
        own = vars(layer)
        originals += [(own, name, own.get(name)) for name in changes]
        own.update(changes)
    try:
        yield
    finally:
        for own, name, original in originals:
            own[name] = original
            if original is None:
                del own[name]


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
    outputs, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=inputs,
        scale=layer.gamma.value if layer.scale else tf.ones(width),
        offset=layer.beta.value if layer.center else tf.zeros(width),
        mean=[] if learns else stored[0].value,
        variance=[] if learns else stored[1].value,
        epsilon=layer.epsilon,
        is_training=learns,
    )
    if learns:
        # The kernel reports the sample variance, and Keras keeps the plain one.
        count = tf.cast(tf.size(inputs) // width, tf.float32)
        for moving, new in zip(
            stored, (mean, variance * (count - 1) / count), strict=True
        ):
            moving.assign(moving * layer.momentum + new * (1 - layer.momentum))
    return outputs
