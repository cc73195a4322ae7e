"""Runs a layer so that it remembers nothing, and draws the same noise each time.

A layer that is random at inference, such as a VAE's sampling, then gives a model and
its narrow copy the same noise, so that they differ only by the cut.
"""

import contextlib
import contextvars
import functools
import itertools
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from unitprune.backend import keras_internals
from unitprune.backend.tensors import Tensor
from unitprune.utils.lazy_tensorflow import tf

_SEED_STATE = "seed_generator_state"
# Those of `tf.random` whose stateless versions take the same arguments after a seed.
_TF_SAMPLERS = {
    "normal": ("shape", "mean", "stddev", "dtype"),
    "truncated_normal": ("shape", "mean", "stddev", "dtype"),
    "uniform": ("shape", "minval", "maxval", "dtype"),
    "categorical": ("logits", "num_samples", "dtype"),
}
_PATCHING = threading.RLock()
_ONE_SEED = contextvars.ContextVar("one_seed", default=False)


class _Scope(keras.StatelessScope):
    """Starts every seed generator afresh, and sees the values of a scope around it."""

    def __init__(self, values: Iterable[Any], seeds: Iterator[int]) -> None:
        super().__init__(list(values))
        self._seeds = seeds

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        value = super().get_current_value(variable)
        if variable.name == _SEED_STATE and (value is None or _ONE_SEED.get()):
            value = keras.ops.convert_to_tensor([next(self._seeds), 0], variable.dtype)
            self.add_update((variable, value))
        if value is None and self.original_scope is not None:
            return self.original_scope.get_current_value(variable)
        return value


@contextlib.contextmanager
def isolated(
    name: str, values: Iterable[tuple[keras.Variable, Tensor]] = ()
) -> Iterator[keras.StatelessScope]:
    """Takes what a layer assigns and its added losses, and fixes its noise.

    Args:
        name: The layer's. The noise depends on it alone.
        values: Variables, each with a value to be read in place of its own.
    """
    first = zlib.crc32(name.encode()) % 2**30
    seeds = itertools.repeat(0) if _ONE_SEED.get() else itertools.count(first)
    with _Scope(values, seeds) as scope, _stateless_tf_samplers(seeds):
        yield scope


@contextlib.contextmanager
def one_seed() -> Iterator[None]:
    """Gives every draw one seed, so that opening a layer does not change its noise."""
    token = _ONE_SEED.set(True)
    try:
        yield
    finally:
        _ONE_SEED.reset(token)


@contextlib.contextmanager
def _stateless_tf_samplers(seeds: Iterator[int]) -> Iterator[None]:
    """Redirects `tf.random` for a while: TensorFlow's seed cannot be put back."""
    if keras.backend.backend() != "tensorflow":
        yield
        return

    def thread_and_graph() -> tuple[int, Any]:
        return threading.get_ident(), tf.compat.v1.get_default_graph()

    def sample(
        kind: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Tensor:
        # The user's own `tf.function` would keep the fixed noise in its trace.
        if thread_and_graph() != start:
            return original(*args, **kwargs)
        given = dict(zip(_TF_SAMPLERS[kind], args, strict=False), **kwargs)
        stateless = getattr(tf.random, f"stateless_{kind}")
        return stateless(**{**given, "seed": [next(seeds), 0]})

    start = thread_and_graph()
    with _PATCHING:
        samplers: dict[str, Any] = {
            kind: functools.partial(sample, kind, getattr(tf.random, kind))
            for kind in _TF_SAMPLERS
        }
        with keras_internals.patch(tf.random, **samplers):
            yield
