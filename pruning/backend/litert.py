"""TensorFlow's converter to LiteRT, and LiteRT's interpreter."""

import contextlib
import io
import re
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from unitprune.utils import checks
from unitprune.utils.lazy_tensorflow import tf

_TRIAL = """
import sys, numpy as np
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter(model_content=sys.stdin.buffer.read())
for name in interpreter.get_signature_list():
    run = interpreter.get_signature_runner(name)
    inputs = run.get_input_details().items()
    for _ in range(3):
        run(**{key: np.ones(x["shape"], x["dtype"]) for key, x in inputs})
"""


class Crash(ValueError):
    """LiteRT's native code dies on a model."""


def interpreter(content: bytes) -> Any:
    """An interpreter for a model, once that has run in a process of its own.

    XNNPACK corrupts the heap on some very narrow int8 models, which would take the
    caller's process with it.
    """
    from ai_edge_litert.interpreter import Interpreter

    trial = subprocess.run(
        [sys.executable, "-c", _TRIAL], input=content, capture_output=True
    )
    if trial.returncode not in (0, 1):  # An ordinary error comes again, below.
        raise Crash(
            "LiteRT's interpreter crashes on this model, as it does on some very "
            "narrow int8 ones. Prune less, or use float."
        )
    return Interpreter(model_content=content)


def convert(
    folder: str,
    signatures: Sequence[str],
    representative: Callable[[], Iterator[Any]] | None,
    integer_io: bool = False,
    activation_bits: int = 8,
) -> bytes:
    """A SavedModel's signatures as a LiteRT model.

    Args:
        folder: The SavedModel.
        signatures: Their names.
        representative: Gives the batches that calibrate int8. None means float.
        integer_io: Whether nothing is left in float, not even inputs and outputs.
        activation_bits: 8 or 16.
    """
    converter = tf.lite.TFLiteConverter.from_saved_model(folder, list(signatures))
    if representative is not None:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = representative
        sets, is_wide = tf.lite.OpsSet, activation_bits == 16
        wide = sets.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
        integer = wide if is_wide else sets.TFLITE_BUILTINS_INT8
        if integer_io:
            converter.target_spec.supported_ops = [integer]
            converter.inference_input_type = tf.int16 if is_wide else tf.int8
            converter.inference_output_type = converter.inference_input_type
        elif is_wide:
            converter.target_spec.supported_ops = [integer, sets.TFLITE_BUILTINS]
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About its own use of old interfaces.
            return converter.convert()
    except OSError:
        raise
    except Exception as error:  # The converter's own error class is private.
        raise ValueError(
            f"LiteRT cannot hold this model: {_cause(error)}. Try another format."
        ) from error


def _cause(error: Exception) -> str:
    """One line from the converter's pages."""
    missing = re.findall(
        r"'tf\.(\w+)' op is neither a custom op nor a flex", str(error)
    )
    if missing:
        return f"it has no operator for {checks.listing(dict.fromkeys(missing))}"
    stated = re.search(r"error: (?:loc\(.*\): )?(.+)", str(error))
    return (stated[1][:300] if stated else checks.cause(error)).rstrip(".")


def quantized(x: np.ndarray, details: Mapping[str, Any]) -> np.ndarray:
    """Values as an input with these details takes them."""
    (scale, zero_point), dtype = details["quantization"], details["dtype"]
    if not scale or not np.issubdtype(dtype, np.integer):
        return x
    limits = np.iinfo(dtype)
    return np.clip(np.round(x / scale) + zero_point, limits.min, limits.max).astype(
        dtype
    )


def dequantized(x: np.ndarray, details: Mapping[str, Any]) -> np.ndarray:
    """The values that an output with these details stands for."""
    scale, zero_point = details["quantization"]
    is_quantized = scale and x.dtype.kind in "iu"
    return (
        (x.astype(np.float32) - zero_point) * np.float32(scale) if is_quantized else x
    )
