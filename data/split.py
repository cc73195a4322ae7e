"""One split of a dataset, before any resizing or scaling."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from unitprune.utils import checks, files
from unitprune.utils.lazy_tensorflow import tf

# What a test split may be called, in the order in which they are looked for.
TEST_NAMES = ("test", "val", "valid", "validation")
MOST_BYTES_IN_MEMORY = 2**31


@dataclasses.dataclass(frozen=True)
class Split:
    """Examples in a fixed order, which can be skipped without decoding them.

    Attributes:
        count: The number of examples.
        records: From a start and a number to a dataset of `(record, label)`.
        decode: From one record to its pixels, from 0 to 255. None if the records
            are images already.
        fingerprint: Gives a digest that changes when the examples do.
    """

    count: int
    records: Callable[[int, int], tf.data.Dataset]
    decode: Callable[[tf.Tensor], tf.Tensor] | None
    fingerprint: Callable[[], str]


@dataclasses.dataclass(frozen=True)
class Splits:
    """A dataset's two splits.

    Attributes:
        train: The training split.
        test: The test split.
        class_names: In the order of their labels.
        shape: The images' own height, width and channels. None where they vary.
        scaling: The scaling that suits them, unless the dataset's entry has one.
    """

    train: Split
    test: Split
    class_names: tuple[str, ...]
    shape: tuple[int | None, ...] = (None, None, 3)
    scaling: str = "symmetric"


def in_memory(
    count: int, load: Callable[[int, int], tuple[np.ndarray, np.ndarray]]
) -> Split:
    """A split of small images. `load(start, number)` gives images and labels."""
    return Split(
        count,
        lambda start, number: tf.data.Dataset.from_tensor_slices(load(start, number)),
        decode=None,
        fingerprint=lambda: files.digest(load(0, count)),
    )


def untuned(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """The dataset without `tf.data`'s tuning thread. Its maps still run in parallel.

    That thread sleeps ever longer, up to a minute, and about one iterator in five
    waits for it to wake before it closes.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def get_partition(
    dataset: tf.data.Dataset, start: int, n_samples: int
) -> tf.data.Dataset:
    """`n_samples` elements from `start` on, or fewer if the dataset runs out."""
    checks.integers(0, start=start, n_samples=n_samples)
    return dataset.skip(start).take(n_samples)
