"""TensorFlow's failures to write, as ordinary errors."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from unitprune.utils import files


@contextlib.contextmanager
def writing(path: files.PathLike) -> Iterator[None]:
    """`files.writing`, for a block in which TensorFlow writes."""
    with files.writing(path):
        try:
            yield
        except tf.errors.OpError as error:
            raise OSError(error.message.split("}} ")[-1].splitlines()[0]) from error
