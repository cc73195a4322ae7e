"""Compiling, and the few operations that differ between backends."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from unitprune.backend import gradients, random_states
from unitprune.backend.tensors import Tensor, to_numpy
from unitprune.utils.lazy_tensorflow import tf

_EAGER_CALLS = 8
_TRACING = threading.RLock()


def is_tensorflow() -> bool:
    """Whether Keras computes with TensorFlow."""
    return keras.backend.backend() == "tensorflow"


@contextlib.contextmanager
def library_call() -> Iterator[None]:
    """Decorates a public call: it keeps the random states, and no autograd graph."""
    with random_states.preserved(), gradients.no_gradients():
        yield


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Within it, a GPU multiplies float32 in full, as checks of exactness need.

    By default it may round the factors to TF32, which has three decimal digits.
    """
    with contextlib.ExitStack() as undo:
        if is_tensorflow():
            config = tf.config.experimental
            before = config.tensor_float_32_execution_enabled()
            undo.callback(config.enable_tensor_float_32_execution, before)
            config.enable_tensor_float_32_execution(False)
        elif keras.backend.backend() == "jax":
            import jax

            undo.enter_context(jax.default_matmul_precision("highest"))
        else:
            import torch

            cudnn = torch.backends.cudnn
            for kernels in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn):
                undo.callback(
                    setattr, kernels, "fp32_precision", kernels.fp32_precision
                )
                kernels.fp32_precision = "ieee"
        yield


def compiled(
    function: Callable[..., Any], variables: Sequence[keras.Variable] | None = None
) -> Callable[..., Any]:
    """Compiles `function(batch, *others)`, which reads the weights of the moment.

    All arguments are nested structures of tensors. One trace serves any number of
    examples along the first axis of those in `batch`. On JAX, only a function whose
    `variables` are all given is compiled.
    """
    if keras.backend.backend() == "jax" and variables is not None:
        return _jitted(function, variables)
    if not is_tensorflow():
        return _eager(function)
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


def compiled_if_reused(
    function: Callable[..., Any], variables: Sequence[keras.Variable]
) -> Callable[..., Any]:
    """Like `compiled`, for a function that may run just a few times.

    A TensorFlow trace costs more than those calls, so they run without one.
    """
    calls = itertools.count(0 if is_tensorflow() else _EAGER_CALLS)
    first, later = _eager(function), compiled(function, variables)
    return lambda *xs: first(*xs) if next(calls) < _EAGER_CALLS else later(*xs)


def _eager(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: function(
        *keras.tree.map_structure(keras.ops.convert_to_tensor, arguments)
    )


def _jitted(function: Callable[..., Any], variables: Sequence[keras.Variable]) -> Any:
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
    if not is_tensorflow():
        return keras.ops.scan(step, start, xs)[1]
    _, example = step(start, tf.nest.map_structure(lambda x: x[0], xs))
    return tf.scan(lambda last, x: step(last[0], x), xs, (start, example))[1]


def dense(x: Tensor) -> Tensor:
    """A sparse tensor as a dense one. Anything else is returned as it is."""
    is_sparse = hasattr(x, "indices") and not callable(x.indices)
    return keras.ops.convert_to_tensor(x, sparse=False) if is_sparse else x


def wait(tensors: Any) -> None:
    """Returns once some tensors have been computed and are in the host's memory."""
    for tensor in keras.tree.flatten(tensors):
        to_numpy(tensor)


def select(mask: Tensor, x: Tensor) -> Tensor:
    """`x` where a mask of ones and zeros is one. Elsewhere zero, even for a NaN."""
    if not is_tensorflow():
        return keras.ops.where(mask != 0, x, keras.ops.zeros((), x.dtype))
    # Unlike `where`, this kernel is vectorised.
    return tf.math.multiply_no_nan(x, tf.cast(mask, x.dtype))


def scope(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    """Where to make variables that a model's training step uses."""
    if not is_tensorflow():
        return contextlib.nullcontext()
    return within(model.distribute_strategy)


def within(strategy: Any) -> contextlib.AbstractContextManager[Any]:
    """The scope of a `tf.distribute` strategy, unless it is the one in force."""
    is_new = (
        not tf.distribute.has_strategy()
        and strategy is not tf.distribute.get_strategy()
    )
    return strategy.scope() if is_new else contextlib.nullcontext()
