"""Compiling, gradients and the few operations that differ between backends."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from unitprune.backend.tensors import Tensor

_TRACING = threading.RLock()


def compiled(
    function: Callable[..., Any], variables: Sequence[keras.Variable] | None = None
) -> Callable[..., Any]:
    """Compiles `function(batch, *others)`, which reads the weights of the moment.

    All arguments are nested structures of tensors. One trace serves any number of
    examples along the first axis of those in `batch`. On JAX, only a function whose
    `variables` are all given is compiled.
    """
    if keras.backend.backend() != "tensorflow":
        return function if variables is None else _jitted(function, variables)
    import tensorflow as tf

    traces: dict[Any, Callable[..., Any]] = {}

    def run(batch: Any, *others: Any) -> Any:
        flat = [tf.convert_to_tensor(x) for x in tf.nest.flatten((batch, others))]
        batched = len(tf.nest.flatten(batch))
        shapes = [tuple(x.shape) for x in flat]
        shapes[:batched] = [shape and (None, *shape[1:]) for shape in shapes[:batched]]
        key = tuple(zip(shapes, (x.dtype for x in flat), strict=True))
        with _TRACING:
            if key not in traces:
                layout = tf.nest.map_structure(lambda x: 0, (batch, *others))
                # No XLA: on a CPU it is slower than TensorFlow's own kernels.
                traces[key] = tf.function(
                    lambda *xs: function(*tf.nest.pack_sequence_as(layout, xs)),
                    autograph=False,
                ).get_concrete_function(*(tf.TensorSpec(*spec) for spec in key))
        return traces[key](*flat)

    return run


def _jitted(function: Callable[..., Any], variables: Sequence[keras.Variable]) -> Any:
    if keras.backend.backend() != "jax":
        return function
    import jax

    @jax.jit
    def run(values: list[Tensor], *arguments: Any) -> Any:
        # As arguments, or they would be frozen into the trace.
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return function(*arguments)

    return lambda *arguments: run([v.value for v in variables], *arguments)


def scan(step: Callable[[Any, Any], tuple[Any, Any]], start: Any, xs: Any) -> Any:
    """The stacked outputs of `carry, outputs = step(carry, x)` along the first axis.

    On TensorFlow, `keras.ops.scan` wants outputs that are shaped like the carry.
    """
    if keras.backend.backend() != "tensorflow":
        return keras.ops.scan(step, start, xs)[1]
    import tensorflow as tf

    _, example = step(start, tf.nest.map_structure(lambda x: x[0], xs))
    return tf.scan(lambda last, x: step(last[0], x), xs, (start, example))[1]


def gradient(function: Callable[[Any], Tensor], at: Any) -> Any:
    """The gradient of a scalar function at a nested structure of tensors."""
    if keras.backend.backend() == "jax":
        import jax

        return jax.grad(function)(at)
    import tensorflow as tf

    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(at)
        value = function(at)
    return tape.gradient(value, at, unconnected_gradients="zero")


def dense(x: Tensor) -> Tensor:
    """A sparse tensor as a dense one. Anything else is returned as it is."""
    is_sparse = hasattr(x, "indices") and not callable(x.indices)
    return keras.ops.convert_to_tensor(x, sparse=False) if is_sparse else x


def wait(tensors: Any) -> None:
    """Returns once some tensors have been computed. On a CPU it copies nothing."""
    for tensor in keras.tree.flatten(tensors):
        np.asarray(tensor)


def select(mask: Tensor, x: Tensor) -> Tensor:
    """`x` where a mask of ones and zeros is one. Elsewhere zero, even for a NaN."""
    if keras.backend.backend() != "tensorflow":
        return keras.ops.where(mask != 0, x, keras.ops.zeros((), x.dtype))
    import tensorflow as tf

    # Unlike `where`, this kernel is vectorised.
    return tf.math.multiply_no_nan(x, tf.cast(mask, x.dtype))


def scope(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    """Where to make variables that a model's training step uses."""
    if keras.backend.backend() != "tensorflow":
        return contextlib.nullcontext()
    return within(model.distribute_strategy)


def within(strategy: Any) -> contextlib.AbstractContextManager[Any]:
    """The scope of a `tf.distribute` strategy, unless it is the one in force."""
    import tensorflow as tf

    is_new = (
        not tf.distribute.has_strategy()
        and strategy is not tf.distribute.get_strategy()
    )
    return strategy.scope() if is_new else contextlib.nullcontext()
