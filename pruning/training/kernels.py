"""TensorFlow's fused kernels, for batch norm, SGD and Adam, which Keras passes over."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from unitprune import backend
from unitprune.backend import keras_internals, optimizer_slots, sublayers
from unitprune.backend.tensors import Tensor
from unitprune.graph.execution import depthwise
from unitprune.utils.lazy_tensorflow import tf

# oneDNN's batch norm is up to 20 times as slow unless the width is a multiple of this.
VECTOR = 8


@contextlib.contextmanager
def fastest(model: keras.Model, synchronised: bool = False) -> Iterator[None]:
    """Within it, a trace of the model gets those kernels. The model stays as it is.

    On other backends it does nothing.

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
    if not backend.is_tensorflow():
        return
    for _, layer in sublayers.walk(model):
        if type(layer) is keras.layers.BatchNormalization:
            if synchronised:
                yield layer, "synchronized", True
            else:
                yield layer, "call", functools.partial(_fused_batch_norm, layer)
        elif faster := depthwise.faster_op(layer):
            yield layer, "convolution_op", faster
    if model.compiled and (step := _fused_update(model.optimizer)):
        yield model.optimizer, "update_step", step


def _fused_batch_norm(
    layer: Any, inputs: Tensor, training: Any = None, mask: Any = None
) -> Tensor:
    fits = (
        len(inputs.shape) == 4 and layer.axis in (-1, 3) and inputs.dtype == tf.float32
    )
    if not fits or mask is not None or getattr(layer, "renorm", False):
        return type(layer).call(layer, inputs, training, mask)
    width, is_training = inputs.shape[-1], bool(training and layer.trainable)
    stored = layer.moving_mean, layer.moving_variance
    padding = -width % VECTOR

    def padded(x: Any) -> Tensor:
        return (
            tf.pad(x, [(0, 0)] * (len(x.shape) - 1) + [(0, padding)]) if padding else x
        )

    results = tf.raw_ops.FusedBatchNormV3(
        x=padded(inputs),
        scale=padded(layer.gamma.value if layer.scale else tf.ones(width)),
        offset=padded(layer.beta.value if layer.center else tf.zeros(width)),
        mean=[] if is_training else padded(stored[0].value),
        variance=[] if is_training else padded(stored[1].value),
        epsilon=layer.epsilon,
        is_training=is_training,
    )
    outputs, mean, variance = (
        tf.slice(x, [0] * len(x.shape), [-1] * (len(x.shape) - 1) + [width])
        if padding
        else x
        for x in results[:3]
    )
    if is_training:
        # The kernel reports the sample variance, and Keras keeps the plain one.
        count = tf.cast(tf.size(inputs) // width, tf.float32)
        for moving, new in zip(
            stored, (mean, variance * (count - 1) / count), strict=True
        ):
            moving.assign(moving * layer.momentum + new * (1 - layer.momentum))
    return outputs


def _fused_update(optimizer: keras.Optimizer) -> Callable[..., None] | None:
    """What can stand for a built optimizer's `update_step`, if it has such a kernel."""
    if type(optimizer) is keras.optimizers.SGD and optimizer.momentum:
        kernel = _momentum
    elif type(optimizer) is keras.optimizers.Adam and not optimizer.amsgrad:
        kernel = _adam
    else:
        return None
    slots, plain = optimizer_slots.Slots(optimizer), optimizer.update_step
    known = {
        id(weight.value): slots.of(weight)
        for weight in optimizer_slots.variables_of(optimizer)
        if weight.dtype == "float32"
    }

    def update(gradient: Any, variable: Any, rate: Any) -> None:
        # A replica's copy of a weight is not known, and an embedding's is sparse.
        if id(variable) not in known or isinstance(gradient, tf.IndexedSlices):
            return plain(gradient, variable, rate)
        handles = {kind: x.value.handle for kind, x in known[id(variable)].items()}
        shared = {"var": variable.handle, "grad": gradient}
        kernel(optimizer, handles)(**shared, lr=tf.cast(rate, tf.float32))

    return update


def _momentum(optimizer: Any, slots: Mapping[str, Tensor]) -> Callable[..., Any]:
    return functools.partial(
        tf.raw_ops.ResourceApplyKerasMomentum,
        accum=slots["momentums"],
        momentum=optimizer.momentum,
        use_nesterov=optimizer.nesterov,
    )


def _adam(optimizer: Any, slots: Mapping[str, Tensor]) -> Callable[..., Any]:
    step = tf.cast(optimizer.iterations + 1, tf.float32)
    return functools.partial(
        tf.raw_ops.ResourceApplyAdam,
        m=slots["momentums"],
        v=slots["velocities"],
        beta1=optimizer.beta_1,
        beta2=optimizer.beta_2,
        beta1_power=tf.pow(optimizer.beta_1, step),
        beta2_power=tf.pow(optimizer.beta_2, step),
        epsilon=optimizer.epsilon,
    )
