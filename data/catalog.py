"""Reads datasets through TensorFlow Datasets."""

from __future__ import annotations

import copy
import functools
import importlib
import itertools
import math
import pathlib
import tarfile
from collections.abc import Callable
from typing import Any

import numpy as np

from unitprune.backend import keras_internals
from unitprune.data import split as splits
from unitprune.utils import files, log_filters
from unitprune.utils.lazy_tensorflow import tf

# Hashing all of ImageNet would take longer than many runs.
_RECORDS_IN_FINGERPRINT = 256
# With TFDS's own ten, a machine with no network hears so after over three minutes.
_RETRIES = 4
# Of the training split, for a dataset that has no other.
_TEST_SHARE = 0.1
_DOWNLOADER = "tensorflow_datasets.core.download.downloader"
_FALSE_ALARM = "`FeatureConnector.dtype` is deprecated"  # TFDS itself uses it.
_IMAGENET_ARCHIVES = ("ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar")


class UnknownDatasetError(ValueError, AssertionError):
    """No dataset has this name."""


def open_tfds(name: str, data_dir: str | None, size: int) -> splits.Splits:
    """Opens a TFDS dataset, and downloads it first if it is not in `data_dir`.

    Args:
        name: Its name in TFDS, with any config or version.
        data_dir: The TFDS folder. None means TFDS's default.
        size: Not needed: images are resized afterwards.
    """
    import tensorflow_datasets as tfds  # Slow to import, and `digits` needs none.

    try:
        builder = tfds.builder(name, data_dir=data_dir, try_gcs=False)
    except tfds.core.DatasetNotFoundError:
        raise UnknownDatasetError(name) from None
    keys = _image_and_label(tfds, builder)
    if not builder.is_prepared() and not _is_readable(builder):
        _prepare(tfds, builder)
    image, label = (builder.info.features[key] for key in keys)
    # Photos may be grey or have transparency, whatever their feature declares.
    shape = *image.shape[:2], 1 if image.shape[2] == 1 else 3
    is_imagenet = builder.name == "imagenet2012"
    _require_splits(builder, ("train", "validation") if is_imagenet else ("train",))
    reader = functools.partial(_Reader, tfds, builder, keys, shape)
    train = reader("train")
    if test_split := _test_split(builder, reader):
        readers = train, reader(test_split)
    else:
        held_out = max(1, round(_TEST_SHARE * train.count))
        readers = train.part(0, -held_out), train.part(-held_out, None)
    fits = None not in shape and (
        train.count * math.prod(shape) <= splits.MOST_BYTES_IN_MEMORY
    )
    both = (
        splits.in_memory(r.count, functools.cache(r.arrays))
        if fits
        else splits.Split(r.count, r.records, r.decode, r.fingerprint)
        for r in readers
    )
    return splits.Splits(next(both), next(both), tuple(label.names), shape)


def _image_and_label(tfds: Any, builder: Any) -> tuple[str, str]:
    """The names of the two features that classification needs."""
    features = builder.info.features
    kinds = tfds.features.Image, tfds.features.ClassLabel
    for keys in (builder.info.supervised_keys, ("image", "label")):
        pairs = zip(keys or (None, None), kinds, strict=False)
        if isinstance(features, tfds.features.FeaturesDict) and all(
            isinstance(key, str) and key in features and isinstance(features[key], kind)
            for key, kind in pairs
        ):
            return keys[0], keys[1]
    raise ValueError(
        f"The TFDS dataset {builder.name!r} has no image with a class label. Choose an "
        "image classification set, or a function that picks its features."
    )


def _test_split(builder: Any, reader: Callable[[str], _Reader]) -> str | None:
    """The first split with a usual name that has labels. Hidden ones are -1."""
    present = builder.info.splits
    if builder.name == "imagenet2012":
        return "validation"
    if not present:  # As under `tfds.testing.mock_data`.
        return "test"
    for name in filter(present.__contains__, splits.TEST_NAMES):
        if next(iter(reader(name).records(0, 1)))[1] >= 0:
            return name
    return None


def _is_readable(builder: Any) -> bool:
    """Under `tfds.testing.mock_data`, a dataset is readable and yet not prepared."""
    try:
        with log_filters.hushed(_FALSE_ALARM):
            builder.as_dataset(split="train")
    except (AssertionError, OSError, ValueError):
        return False
    return True


def _require_splits(builder: Any, wanted: tuple[str, ...]) -> None:
    """TFDS takes ImageNet as prepared once any one of its archives has been."""
    present = builder.info.splits
    if present and (missing := [name for name in wanted if name not in present]):
        raise ValueError(
            f"{builder.data_dir} was prepared without the split {missing[0]!r}, and "
            "TFDS never adds one. Move that folder away, put all of the dataset's "
            "archives in place, and run this again."
        )


def _require_prerequisites(name: str, manual: pathlib.Path, elsewhere: str) -> None:
    """Finds out now what TFDS would only after hours of work, if at all."""
    if name == "caltech_birds2011":
        try:
            importlib.import_module("cv2")
        except ImportError as error:
            raise ValueError(
                f"TFDS needs OpenCV to prepare cub200 ({error}). In unitprune's "
                "folder, run: pip install '.[cub200]' (or pip install "
                f"opencv-python-headless). {elsewhere}"
            ) from None
    if name == "imagenet2012":
        missing = [each for each in _IMAGENET_ARCHIVES if not (manual / each).is_file()]
        if missing:
            raise FileNotFoundError(
                f"{name} needs a manual download of both its archives, and {manual} "
                f"(the manual_dir) lacks {' and '.join(missing)}. Register at "
                "image-net.org to get them, put them there, and run this again. "
                f"{elsewhere}"
            )


def _prepare(tfds: Any, builder: Any) -> None:
    root = pathlib.Path(builder.data_dir_root)
    elsewhere = (
        "If it is prepared elsewhere, set `get_datasets.data_dir` to that folder."
    )
    manual = root / "downloads" / "manual"
    _require_prerequisites(builder.name, manual, elsewhere)
    try:
        config = tfds.download.DownloadConfig(try_download_gcs=False)
        downloader = importlib.import_module(_DOWNLOADER)
        with keras_internals.patch(downloader, MAX_RETRIES=_RETRIES):
            builder.download_and_prepare(download_config=config)
    except (
        AssertionError,
        OSError,
        tarfile.TarError,
        tfds.download.DownloadError,
    ) as error:
        if builder.MANUAL_DOWNLOAD_INSTRUCTIONS:
            raise OSError(
                f"Could not prepare {builder.name} from the archives in {manual}. "
                f"Check that they are whole, and the free space. {elsewhere} ({error})"
            ) from error
        raise OSError(
            f"{builder.name} is not in {root}, and downloading it failed. Check the "
            f"network and the free space. {elsewhere} ({error})"
        ) from error


class _Reader:
    """One split, or a part of it, in the order of its files."""

    def __init__(
        self, tfds: Any, builder: Any, keys: tuple[str, str], shape: Any, split: str
    ) -> None:
        self._builder, self._split, self._start = builder, split, 0
        self._keys, self._shape = keys, shape
        self._options = {
            "decoders": tfds.decode.PartialDecoding(
                set(keys), {keys[0]: tfds.decode.SkipDecoding()}
            ),
            # One file at a time, so that a slice is a run of the whole split.
            "read_config": tfds.ReadConfig(
                interleave_cycle_length=1, try_autocache=False
            ),
        }
        # Only a split whose metadata is known can be sliced.
        self._sliceable = split in builder.info.splits
        self.count = (
            builder.info.splits[split].num_examples
            if self._sliceable
            else int(self._read(split).reduce(0, lambda count, _: count + 1))
        )

    def part(self, start: int, stop: int | None) -> _Reader:
        part, rows = copy.copy(self), range(self.count)[start:stop]
        part._start, part.count = rows.start, len(rows)
        return part

    def _read(self, split: str) -> tf.data.Dataset:
        with log_filters.hushed(_FALSE_ALARM):
            examples = self._builder.as_dataset(split=split, **self._options)
        return examples.map(lambda example: tuple(example[key] for key in self._keys))

    def records(self, start: int, number: int) -> tf.data.Dataset:
        start += self._start
        if self._sliceable:
            return self._read(f"{self._split}[{start}:{start + number}]")
        return splits.get_partition(self._read(self._split), start, number)

    def decode(self, record: tf.Tensor) -> tf.Tensor:
        return tf.io.decode_image(record, self._shape[2], expand_animations=False)

    def arrays(self, start: int, number: int) -> tuple[np.ndarray, np.ndarray]:
        @tf.autograph.experimental.do_not_convert
        def decode(
            records: tf.Tensor, labels: tf.Tensor
        ) -> tuple[tf.Tensor, tf.Tensor]:
            images = tf.map_fn(self.decode, records, fn_output_signature=tf.uint8)
            return tf.ensure_shape(images, (None, *self._shape)), labels

        batches = self.records(start, number).batch(500).map(decode, tf.data.AUTOTUNE)
        images, labels = zip(*splits.untuned(batches).as_numpy_iterator(), strict=True)
        return np.concatenate(images), np.concatenate(labels)

    def fingerprint(self) -> str:
        first = self.records(0, min(self.count, _RECORDS_IN_FINGERPRINT))
        shards = pathlib.Path(self._builder.data_dir).glob(f"*-{self._split}.*")
        sizes = [path.stat().st_size for path in sorted(shards)]
        return files.digest(
            [self.count, sizes, *itertools.chain(*first.as_numpy_iterator())]
        )
