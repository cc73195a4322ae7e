"""Reads datasets through TensorFlow Datasets."""

from __future__ import annotations

import functools
import importlib
import itertools
import pathlib
import tarfile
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
_DOWNLOADER = "tensorflow_datasets.core.download.downloader"
_FALSE_ALARM = "`FeatureConnector.dtype` is deprecated"  # TFDS itself uses it.
_IMAGENET_ARCHIVES = ("ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar")


def open_tfds(
    name: str, test_split: str, data_dir: str | None, size: int, small: bool = False
) -> splits.Splits:
    """Opens a TFDS dataset, and downloads it first if it is not in `data_dir`.

    Args:
        name: Its name in TFDS.
        test_split: The split that serves for testing.
        data_dir: The TFDS folder. None means TFDS's default.
        size: The side of its images, if they are `small`.
        small: Whether the images have one size and fit in memory.
    """
    import tensorflow_datasets as tfds  # Slow to import, and `digits` needs none.

    builder = tfds.builder(name, data_dir=data_dir, try_gcs=False)
    if not builder.is_prepared() and not _is_readable(builder):
        _prepare(tfds, builder)
    _require_splits(builder, ("train", test_split))
    readers = [_Reader(tfds, builder, split) for split in ("train", test_split)]
    train, test = (
        splits.in_memory(r.count, functools.cache(functools.partial(r.arrays, size)))
        if small
        else splits.Split(r.count, r.records, _decode, r.fingerprint)
        for r in readers
    )
    return splits.Splits(train, test, tuple(builder.info.features["label"].names))


def _is_readable(builder: Any) -> bool:
    """Under `tfds.testing.mock_data`, a dataset is readable and yet not prepared."""
    try:
        with log_filters.hushed(_FALSE_ALARM):
            builder.as_dataset(split="train")
    except (AssertionError, OSError, ValueError):
        return False
    return True


def _require_splits(builder: Any, wanted: tuple[str, str]) -> None:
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
    root = pathlib.Path(builder.data_dir).parents[1]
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


def _decode(record: tf.Tensor) -> tf.Tensor:
    return tf.io.decode_image(record, channels=3, expand_animations=False)


class _Reader:
    """One split, in the order of its files."""

    def __init__(self, tfds: Any, builder: Any, split: str) -> None:
        self._builder, self._split = builder, split
        self._options = {
            "decoders": tfds.decode.PartialDecoding(
                {"image", "label"}, {"image": tfds.decode.SkipDecoding()}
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

    def _read(self, split: str) -> tf.data.Dataset:
        with log_filters.hushed(_FALSE_ALARM):
            examples = self._builder.as_dataset(split=split, **self._options)
        return examples.map(lambda example: (example["image"], example["label"]))

    def records(self, start: int, number: int) -> tf.data.Dataset:
        if self._sliceable:
            return self._read(f"{self._split}[{start}:{start + number}]")
        return splits.get_partition(self._read(self._split), start, number)

    def arrays(
        self, size: int, start: int, number: int
    ) -> tuple[np.ndarray, np.ndarray]:
        @tf.autograph.experimental.do_not_convert
        def decode(
            records: tf.Tensor, labels: tf.Tensor
        ) -> tuple[tf.Tensor, tf.Tensor]:
            images = tf.map_fn(_decode, records, fn_output_signature=tf.uint8)
            return tf.ensure_shape(images, (None, size, size, 3)), labels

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
