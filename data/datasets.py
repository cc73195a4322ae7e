"""`get_datasets`: the five pipelines that the experiments use."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
from collections.abc import Sequence
from typing import Any

import gin
import numpy as np

from unitprune.data import scaling as scalings
from unitprune.data import sources
from unitprune.data.geometry import Geometry
from unitprune.data.split import Split, Splits, untuned
from unitprune.utils import checks, files
from unitprune.utils.lazy_tensorflow import tf
from unitprune.utils.workers import ALONE, Workers

_NAMES = ("dataset_train", "dataset_test", "subset_val", "subset_test", "subset_val2")
_STREAMED_BATCH_BYTES = 16 * 2**20


def _unconverted(method: Any) -> Any:
    """The pipelines have no branch on a tensor, and AutoGraph takes 0.5 s to see so."""
    return lambda *args, **kwargs: tf.autograph.experimental.do_not_convert(method)(
        *args, **kwargs
    )


@dataclasses.dataclass(frozen=True)
class DatasetInfo:
    """What a model must agree on with its data, and where that data is."""

    name: str
    image_shape: tuple[int, ...]
    scaling: str
    class_names: tuple[str, ...]
    data_dir: str | None
    resize: str = "crop"
    augmentation: tuple[str, ...] | None = None


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The arguments of `get_datasets` that choose and batch the examples."""

    eval_size: int
    val_size: int
    batch_size: int
    shuffle_size: int
    num_parallel_calls: int
    prefetch_n: int
    chunk_size: int
    val_disjoint: bool
    seed: int


@dataclasses.dataclass(frozen=True)
class Subset:
    """Some examples of a split, in order. Past its end they go on from its start."""

    split: Split
    start: int
    count: int

    def records(self) -> tf.data.Dataset:
        """Their undecoded records."""
        head = min(self.count, self.split.count - self.start)
        records = self.split.records(self.start, head)
        if head < self.count:
            records = records.concatenate(self.split.records(0, self.count - head))
        return records


class Datasets(Sequence["tf.data.Dataset"]):
    """The five datasets, each built when first asked for. Unpack it like a tuple.

    Attributes:
        info: What the data is.
        sampling: How it is chosen and batched.
        parts: The examples behind each of the five, by name.
    """

    def __init__(
        self, info: DatasetInfo, splits: Splits, geometry: Geometry, sampling: Sampling
    ) -> None:
        self.info, self.sampling, self._geometry = info, sampling, geometry
        self.parts = _choose_parts(splits, sampling)
        self._built: dict[str, tf.data.Dataset] = {}

    def __len__(self) -> int:
        return len(_NAMES)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self[i] for i in range(len(self))[index])
        name = _NAMES[index]
        if name not in self._built:
            self._built[name] = self._build(name)
        return self._built[name]

    @property
    def steps_per_epoch(self) -> int:
        """The number of training batches in an epoch, a short last one included."""
        return math.ceil(self.parts["dataset_train"].count / self.sampling.batch_size)

    def training_batches(
        self, first_step: int, workers: Workers = ALONE
    ) -> tf.data.Dataset:
        """Endless training batches, each a function of the seed and its step.

        Of several `workers`, each decodes and gets only its own rows of a batch.
        """
        epoch, skipped = divmod(first_step, self.steps_per_epoch)
        return self._augmented(tf.data.Dataset.counter(epoch), skipped, workers)

    def streamed(self, name: str) -> tf.data.Dataset:
        """One of the four fixed datasets, in batches that take little memory."""
        fitting = _STREAMED_BATCH_BYTES // (4 * math.prod(self.info.image_shape))
        size = max(1, min(fitting, self.sampling.chunk_size or fitting))
        return untuned(self._fixed(name, size))

    def fingerprint(self) -> str:
        """A digest of both splits' examples, and of whether they are stretched."""
        digests = [self.parts[name].split.fingerprint() for name in _NAMES[:2]]
        resizing = [] if self.info.resize == "crop" else [self.info.resize]
        return files.digest([*digests, *resizing])

    def _build(self, name: str) -> tf.data.Dataset:
        sampling = self.sampling
        if name == "dataset_test":
            return self._fixed(name, sampling.batch_size)
        if name != "dataset_train":
            return self._fixed(name, sampling.chunk_size or self.parts[name].count)
        # A new epoch number at each pass, so that `fit` gets a new order.
        epoch = tf.data.Dataset.random(sampling.seed, rerandomize_each_iteration=True)
        return self._augmented(epoch.take(1), 0).apply(
            tf.data.experimental.assert_cardinality(self.steps_per_epoch)
        )

    @_unconverted
    def _fixed(self, name: str, batch_size: int) -> tf.data.Dataset:
        part = self.parts[name]
        return (
            part.records()
            .batch(batch_size)
            .map(
                lambda records, labels: (self._images(part, records, None), labels),
                self.sampling.num_parallel_calls,
            )
            .prefetch(1)
        )

    @functools.cached_property
    def _train_records(self) -> tf.data.Dataset:
        return self.parts["dataset_train"].records()

    @_unconverted
    def _augmented(
        self, epochs: tf.data.Dataset, skipped: int, workers: Workers = ALONE
    ) -> tf.data.Dataset:
        rows = slice(workers.index, None, workers.size)
        sampling, part = self.sampling, self.parts["dataset_train"]
        records, buffer = self._train_records, min(sampling.shuffle_size, part.count)

        def shuffled(epoch: tf.Tensor) -> tf.data.Dataset:
            seed = tf.random.stateless_uniform(
                (), tf.stack([epoch, sampling.seed]), 1, 2**31 - 1, tf.int64
            )
            # Otherwise `shuffle` would mix in TensorFlow's global seed.
            tf.compat.v1.get_default_graph().seed = 1
            order = records.shuffle(buffer, seed, reshuffle_each_iteration=False)
            batches = order.batch(sampling.batch_size).enumerate()
            return batches.map(lambda index, batch: (tf.stack([seed, index]), *batch))

        return (
            epochs.flat_map(shuffled)
            .skip(skipped)
            .map(
                lambda seed, batch, labels: (
                    self._images(part, batch, seed, rows),
                    labels[rows],
                ),
                sampling.num_parallel_calls,
            )
            .prefetch(sampling.prefetch_n)
        )

    def _images(
        self,
        part: Subset,
        records: tf.Tensor,
        seed: tf.Tensor | None,
        rows: slice = slice(None),
    ) -> tf.Tensor:
        height, width, channels = self.info.image_shape
        decode, size = part.split.decode, (height, width)
        pixels = self._geometry.batch(records, decode, size, seed, rows)
        if pixels.shape[-1] != channels:
            to_grey, to_colour = tf.image.rgb_to_grayscale, tf.image.grayscale_to_rgb
            pixels = to_grey(pixels) if channels == 1 else to_colour(pixels)
        return scalings.SCALINGS[self.info.scaling](pixels)


def _choose_parts(splits: Splits, sampling: Sampling) -> dict[str, Subset]:
    train, test = splits.train, splits.test
    # `RandomState` promises the same numbers in every version of NumPy.
    offset = int(np.random.RandomState(sampling.seed).randint(train.count))
    val_count = min(sampling.val_size, train.count)
    val2_offset = val_count if sampling.val_disjoint else 0
    if val2_offset == train.count:
        logging.getLogger(__name__).warning(
            "The scoring subset takes all %d training examples, so the training loss "
            "is measured on them too. Lower `val_size` to keep the two apart.",
            train.count,
        )
        val2_offset = 0
    val2_count = min(sampling.eval_size, train.count - val2_offset)
    return {
        "dataset_train": Subset(train, 0, train.count),
        "dataset_test": Subset(test, 0, test.count),
        "subset_val": Subset(train, offset, val_count),
        "subset_test": Subset(test, 0, min(sampling.eval_size, test.count)),
        "subset_val2": Subset(train, (offset + val2_offset) % train.count, val2_count),
    }


@gin.configurable
def get_datasets(
    dataset_name: sources.Dataset = "cifar10",
    eval_size: int = 1000,
    val_size: int = 1000,
    batch_size: int = 32,
    shuffle_size: int = 10000,
    num_parallel_calls: int | None = None,
    chunk_size: int | None = None,
    data_dir: files.PathLike | None = None,
    val_disjoint: bool = True,
    seed: int = 8,
    image_size: int | None = None,
    scaling: str | None = None,
    resize: str | None = None,
    channels: int | None = None,
    augmentation: str | Sequence[str] | None = None,
    prefetch_n: int | None = None,
) -> Datasets:
    """Opens a dataset.

    Args:
        dataset_name: cifar10, imagenet, imagenet_vgg, cub200, digits or folder. Or any
            image classification set in TFDS, an .npz file, or a function that returns
            a training and a test `tf.data` dataset of `(image, label)`.
        eval_size: The size of `subset_test` and of `subset_val2`.
        val_size: The size of `subset_val`.
        batch_size: For `dataset_train` and `dataset_test`.
        shuffle_size: The buffer that shuffles `dataset_train`.
        num_parallel_calls: Batches prepared at once. None lets `tf.data` choose.
        chunk_size: If positive, the batch size of the subsets. Otherwise each
            is one batch.
        data_dir: The TFDS folder, or for `folder` the folder of photos.
        val_disjoint: Whether `subset_val2` follows `subset_val`, or starts with it.
        seed: Drives the order, the augmentation and where `subset_val` starts.
        image_size: The side of an image, if not the dataset's own.
        scaling: symmetric, unit, raw, imagenet or vgg, if not the dataset's own.
        resize: How photos reach that size: crop (the default) or stretch.
        channels: 1 for grey images or 3 for colour, if not the dataset's own.
        augmentation: "none", or any of "shift" or "crop", and "flip". None means the
            dataset's own, which for your own data and TFDS names is "none".
        prefetch_n: The training batches that are prepared ahead. None means 2.

    Returns:
        `dataset_train`, `dataset_test`, `subset_val` (to score on), `subset_test`
        and `subset_val2` (for the training loss). Only the first is random.
    """
    source = sources.find_source(dataset_name)
    checks.integers(1, eval_size=eval_size, val_size=val_size)
    checks.integers(1, batch_size=batch_size, shuffle_size=shuffle_size)
    checks.optional_integers(
        -1, num_parallel_calls=num_parallel_calls, chunk_size=chunk_size
    )
    checks.paths(data_dir=data_dir or ".")
    checks.booleans(val_disjoint=val_disjoint)
    checks.seed(seed)
    checks.optional_integers(1, image_size=image_size, channels=channels)
    checks.optional_integers(-1, prefetch_n=prefetch_n)
    name, size = sources.name_of(dataset_name), image_size or source.size
    if size != source.size and not source.resizable:
        raise ValueError(
            f"{name} has images of size {source.size} only, got `image_size` {size}."
        )
    if scaling is not None:  # Now, since opening may take long.
        scalings.find_scaling(scaling, channels or source.channels)
    folder = sources.locate(dataset_name, data_dir)
    geometry = source.geometry.resizing(resize).augmenting(augmentation)
    splits = source.open(folder, geometry.decoded_size(size))
    shape = _image_shape(splits.shape, image_size, source.size, channels)
    scaling = scaling or source.scaling or splits.scaling
    scalings.find_scaling(scaling, shape[2])
    sampling = Sampling(
        eval_size=eval_size,
        val_size=val_size,
        batch_size=batch_size,
        shuffle_size=shuffle_size,
        num_parallel_calls=num_parallel_calls or tf.data.AUTOTUNE,
        prefetch_n=2 if prefetch_n is None else prefetch_n,
        chunk_size=max(chunk_size or 0, 0),
        val_disjoint=val_disjoint,
        seed=seed,
    )
    chosen = None if augmentation is None else geometry.augmentation
    info = DatasetInfo(
        name, shape, scaling, splits.class_names, folder, geometry.resize, chosen
    )
    return Datasets(info, splits, geometry, sampling)


def _image_shape(
    own: Sequence[Any], size: int | None, usual_size: int, channels: int | None
) -> tuple[int, int, int]:
    """Images of one shape keep it, unless a size other than their height is asked."""
    height, width, own_channels = own
    if None in (height, width) or size not in (None, height):
        height = width = size or usual_size
    if channels not in (None, own_channels) and {channels, own_channels} != {1, 3}:
        raise ValueError(
            f"The images have {own_channels} channel(s), so `channels` cannot be "
            f"{channels}. It converts between grey (1) and colour (3)."
        )
    return height, width, channels or own_channels
