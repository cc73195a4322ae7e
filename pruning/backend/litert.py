"""TensorFlow's converter to LiteRT, and LiteRT's interpreter."""

import contextlib
import io
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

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
) -> bytes:
    """A SavedModel's signatures as a LiteRT model: int8, given representative data."""
    converter = tf.lite.TFLiteConverter.from_saved_model(folder, list(signatures))
    if representative is not None:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = representative
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About its own use of old interfaces.
            return converter.convert()
    except OSError:
        raise
    except Exception as error:  # The converter's own error class is private.
        raise ValueError(
            f"LiteRT cannot hold this model. Try another format. ({str(error)[:500]})"
        ) from error
