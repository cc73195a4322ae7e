"""TensorFlow's converter to LiteRT."""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any


def convert(
    folder: str,
    signatures: Sequence[str],
    representative: Callable[[], Iterator[Any]] | None,
) -> bytes:
    """A SavedModel's signatures as a LiteRT model: int8, given representative data."""
    import tensorflow as tf

    converter = tf.lite.TFLiteConverter.from_saved_model(folder, list(signatures))
    if representative is not None:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = representative
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return converter.convert()
    except OSError:
        raise
    except Exception as error:  # The converter's own error class is private.
        raise ValueError(
            f"LiteRT cannot hold this model. Try another format. ({str(error)[:500]})"
        ) from error
