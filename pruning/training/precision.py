"""Mixed precision on a CPU: products in bfloat16, weights and the loss in float32."""

import contextlib
import logging
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import keras

from unitprune import backend
from unitprune.backend import sublayers
from unitprune.graph.tracing import decomposition
from unitprune.utils.lazy_tensorflow import tf

_REWRITE = "auto_mixed_precision_onednn_bfloat16"
_VECTOR = 16
_FLAGS = {"avx512_bf16", "amx_bf16"}
_PROCESSOR = pathlib.Path("/proc/cpuinfo")
_LIMITS_WITHOUT_BFLOAT16 = (
    "SSE41",
    "AVX",
    "AVX2",
    "AVX2_VNNI",
    "AVX512_CORE",
    "AVX512_CORE_VNNI",
)
_DEPTHWISE = (
    keras.layers.DepthwiseConv1D,
    keras.layers.DepthwiseConv2D,
    *decomposition.SEPARABLE,
)


def has_bfloat16() -> bool:
    """Whether the processor multiplies bfloat16 itself, and oneDNN may use that."""
    if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in _LIMITS_WITHOUT_BFLOAT16:
        return False
    return _PROCESSOR.exists() and bool(_FLAGS & set(_PROCESSOR.read_text().split()))


def can_help(model: keras.Model) -> bool:
    """False, with a warning, where bfloat16 is known to be the slower."""
    reasons = [_obstacle(layer) for _, layer in sublayers.walk(model)]
    if not has_bfloat16():
        reasons = ["this processor has no bfloat16 instructions"]
    if not backend.is_tensorflow():
        reasons = ["`mixed_precision` is for the TensorFlow backend"]
    if reason := next(filter(None, reasons), None):
        logging.getLogger(__name__).warning("Training in float32: %s.", reason)
    return not reason


def _obstacle(layer: Any) -> str | None:
    grouped = hasattr(layer, "kernel_size") and getattr(layer, "groups", 1) > 1
    if grouped or isinstance(layer, _DEPTHWISE):
        return f"{layer.name!r} is depthwise or grouped, which is slow in bfloat16"
    is_norm = isinstance(layer, keras.layers.BatchNormalization) and layer.built
    if is_norm and layer.moving_mean.shape[0] % _VECTOR:
        return f"the width of {layer.name!r} is no multiple of {_VECTOR}"
    return None


@contextlib.contextmanager
def mixed() -> Iterator[None]:
    """Within it, TensorFlow rewrites the functions that are called."""
    before = tf.config.optimizer.get_experimental_options().get(_REWRITE, False)
    tf.config.optimizer.set_experimental_options({_REWRITE: True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({_REWRITE: before})
