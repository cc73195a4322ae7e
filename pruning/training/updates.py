"""TensorFlow's fused SGD and Adam updates, which Keras spells out op by op."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from unitprune.backend import optimizer_slots


def faster_step(optimizer: keras.Optimizer) -> Callable[..., None] | None:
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


def _momentum(optimizer: Any, slots: Mapping[str, tf.Tensor]) -> Callable[..., Any]:
    return functools.partial(
        tf.raw_ops.ResourceApplyKerasMomentum,
        accum=slots["momentums"],
        momentum=optimizer.momentum,
        use_nesterov=optimizer.nesterov,
    )


def _adam(optimizer: Any, slots: Mapping[str, tf.Tensor]) -> Callable[..., Any]:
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
