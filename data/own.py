"""A user's own labelled images: an .npz file, or a function that gives `tf.data`."""

from __future__ import annotations

import itertools
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from unitprune.data import arrays
from unitprune.data import split as splits
from unitprune.utils import files
from unitprune.utils.lazy_tensorflow import tf

_MOST_CLASSES = 100_000
_READ_AT_ONCE = 256
_WANTED = "(train, test): two `tf.data` datasets of `(image, label)`"

Labelled = tuple[np.ndarray, np.ndarray]


def open_npz(name: str, data_dir: str | None, size: int) -> splits.Splits:
    """The file of this name in `data_dir`."""
    path = pathlib.Path(data_dir or ".", name)
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no file {path}. Give its path as `dataset_name`, or its folder "
            "as `get_datasets.data_dir`."
        )
    return _from_arrays(str(path), *arrays.read_splits(path))


def _from_arrays(source: str, train: Labelled, test: Labelled) -> splits.Splits:
    train, test = (
        _checked(f"the {name} split of {source}", *pair)
        for name, pair in (("training", train), ("test", test))
    )
    shape = train[0].shape[1:]
    scaling = _usual_scaling(train[0])
    if test[0].shape[1:] != shape or test[0].dtype.kind != train[0].dtype.kind:
        raise ValueError(
            f"The training images of {source} are {train[0].dtype} of shape {shape}, "
            f"but its test images are {test[0].dtype} of shape {test[0].shape[1:]}. "
            "Prepare both alike."
        )

    def split(images: np.ndarray, labels: np.ndarray) -> splits.Split:
        if _is_sorted(labels):  # Mixed once, so that a subset is not all of one class.
            order = np.random.RandomState(0).permutation(len(labels))
            images, labels = images[order], labels[order]
        return splits.in_memory(
            len(labels),
            lambda start, count: (images[start:][:count], labels[start:][:count]),
        )

    return splits.Splits(
        split(*train),
        split(*test),
        _class_names(source, train[1], test[1]),
        shape,
        scaling,
    )


def _is_sorted(labels: np.ndarray) -> bool:
    """Whether classes come in runs, far more than they would by chance."""
    chance = 1 - np.square(np.bincount(labels) / len(labels)).sum()
    return np.count_nonzero(np.diff(labels)) < chance * len(labels) / 2


def _usual_scaling(images: np.ndarray) -> str:
    """Whole numbers up to 255 are pixels. Anything else is taken as scaled already."""
    are_pixels = images.dtype.kind in "iu" and 0 <= images.min() <= images.max() <= 255
    return "symmetric" if are_pixels and images.max() > 1 else "raw"


def _checked(source: str, images: np.ndarray, labels: np.ndarray) -> Labelled:
    if images.ndim not in (3, 4) or not images.size or images.dtype.kind not in "biuf":
        raise ValueError(
            f"The images of {source} must be numbers of shape (examples, height, width)"
            f" or (examples, height, width, channels), got {images.dtype} of shape "
            f"{images.shape}."
        )
    if images.dtype.kind == "f" and not np.isfinite(images).all():
        raise ValueError(f"The images of {source} have NaN or infinite values.")
    if labels.shape[:1] != images.shape[:1]:
        raise ValueError(
            f"There are {len(images):,} images in {source}, but its labels have shape "
            f"{labels.shape}. Give one label for each image."
        )
    if images.dtype.kind in "bf":
        images = images.astype(np.float32, copy=False)
    return images if images.ndim == 4 else images[..., None], _numbers(source, labels)


def _numbers(source: str, labels: np.ndarray) -> np.ndarray:
    """Class numbers [examples], from those or from one-hot rows."""
    if labels.dtype.kind in "biuf" and labels.ndim == 2:
        if labels.shape[1] == 1:
            labels = labels[:, 0]
        elif np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
            labels = labels.argmax(axis=1)
    are_numbers = labels.dtype.kind in "biuf" and labels.ndim == 1
    if not are_numbers or not np.isin(labels, np.arange(_MOST_CLASSES)).all():
        raise ValueError(
            f"The labels of {source} must be class numbers from 0 (below "
            f"{_MOST_CLASSES:,}), or one-hot rows. Got {labels.dtype} of shape "
            f"{labels.shape}, such as {labels.ravel()[:3].tolist()}."
        )
    return labels.astype(np.int64)


def _class_names(source: str, train: np.ndarray, test: np.ndarray) -> tuple[str, ...]:
    if test.max() > train.max() or not train.max():
        raise ValueError(
            f"The training labels of {source} go up to {train.max()}, and its test "
            f"labels to {test.max()}. Training needs at least two classes, and all "
            "that the test split has."
        )
    return tuple(map(str, range(train.max() + 1)))


def open_function(
    function: Callable[[], Any], data_dir: str | None, size: int
) -> splits.Splits:
    """What a function returns. Unless it is large, it is read into memory."""
    source = f"the dataset function {getattr(function, '__name__', function)!r}"
    pair = _two_datasets(source, function())
    train, test = (_examples(source, each) for each in pair)
    for examples in (train, test):
        _require_fixed_order(source, examples)
    spec = train.element_spec[0]
    train_labels, test_labels = (_labels(source, each) for each in (train, test))
    counts = len(train_labels), len(test_labels)
    if spec.shape.is_fully_defined():
        size = sum(counts) * spec.shape.num_elements() * spec.dtype.size
        if size <= splits.MOST_BYTES_IN_MEMORY:
            return _from_arrays(source, _read(train), _read(test))
    first, _ = next(train.as_numpy_iterator())
    return splits.Splits(
        _streamed(train, train_labels),
        _streamed(test, test_labels),
        _class_names(source, train_labels, test_labels),
        (*spec.shape[:2], first.shape[2]),
        _usual_scaling(first),
    )


def _two_datasets(source: str, given: Any) -> list[tf.data.Dataset]:
    if isinstance(given, Mapping):
        test = next((name for name in splits.TEST_NAMES if name in given), None)
        given = given.get("train"), given.get(test)
    found = list(given) if isinstance(given, list | tuple) else [given]
    if len(found) != 2 or not all(isinstance(x, tf.data.Dataset) for x in found):
        kinds = ", ".join(type(each).__name__ for each in found)
        raise ValueError(f"Expected {source} to return {_WANTED}. It gave: {kinds}.")
    return found


def _examples(source: str, dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Single `(image, label)` pairs, whose image has an axis for its channels."""
    spec = dataset.element_spec
    if isinstance(spec, Mapping) and {"image", "label"} <= spec.keys():
        return _examples(source, dataset.map(lambda x: (x["image"], x["label"])))
    is_pair = isinstance(spec, tuple) and len(spec) == 2
    if not is_pair or not all(isinstance(x, tf.TensorSpec) for x in spec):
        raise ValueError(f"Expected {source} to return {_WANTED}. One holds {spec}.")
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError(f"The data of {source} has no end. Leave out `repeat`.")
    image, label = (each.shape for each in spec)
    if image.rank == 4 or (image.rank == 3 and label.rank and label[0] == image[0]):
        dataset, image = dataset.unbatch(), image[1:]
    if image.rank not in (2, 3):
        raise ValueError(
            f"The images of {source} must have shape (height, width) or (height, "
            f"width, channels), got {image}. `tf.ensure_shape` sets an unknown one."
        )
    if image.rank == 2:
        dataset = dataset.map(lambda x, y: (x[..., None], y))
    return splits.untuned(dataset)


def _head(examples: tf.data.Dataset) -> str:
    first = examples.take(_READ_AT_ONCE).as_numpy_iterator()
    return files.digest(itertools.chain.from_iterable(first))


def _require_fixed_order(source: str, examples: tf.data.Dataset) -> None:
    if _head(examples) != _head(examples):
        raise ValueError(
            f"The data of {source} differs from one pass to the next, so a run could "
            "not resume. Leave out shuffling and random augmentation: training does "
            "both, as `get_datasets.augmentation` says."
        )


def _labels(source: str, examples: tf.data.Dataset) -> np.ndarray:
    batches = list(examples.map(lambda _, y: y).batch(4096).as_numpy_iterator())
    if not batches:
        raise ValueError(f"A split of {source} is empty.")
    return _numbers(source, np.concatenate(batches))


def _read(examples: tf.data.Dataset) -> Labelled:
    batches = examples.batch(_READ_AT_ONCE).as_numpy_iterator()
    images, labels = zip(*batches, strict=True)
    return np.concatenate(images), np.concatenate(labels)


def _streamed(examples: tf.data.Dataset, labels: np.ndarray) -> splits.Split:
    """Images of any size go into a batch as bytes, and are resized afterwards."""
    spec = examples.element_spec[0]
    encoded = examples.map(lambda image, _: tf.io.serialize_tensor(image))
    records = tf.data.Dataset.zip(encoded, tf.data.Dataset.from_tensor_slices(labels))
    return splits.Split(
        len(labels),
        lambda start, count: splits.get_partition(records, start, count),
        lambda x: tf.ensure_shape(tf.io.parse_tensor(x, spec.dtype), spec.shape),
        lambda: files.digest([_head(examples), labels]),
    )
