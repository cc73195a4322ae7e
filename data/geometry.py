"""Resizing, cropping and augmentation. All randomness comes from a given seed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from unitprune.utils import checks
from unitprune.utils.lazy_tensorflow import tf

# Up to this size, a crop of a small part would leave too little to learn from.
_LARGEST_SHIFTED_SIZE = 64
_LARGER_THAN_ANY_PHOTO = 2**20

RESIZINGS = ("stretch", "crop")
AUGMENTATIONS = ("shift", "crop", "flip")

Decode = Callable[["tf.Tensor"], "tf.Tensor"]


@dataclasses.dataclass(frozen=True)
class Geometry:
    """How a dataset's images reach their final size.

    Attributes:
        margin: For evaluation, the short side is resized to `size * margin`
            before the central crop.
        augmentation: Some of `AUGMENTATIONS`. None means a flip, with a shift for
            small images and a crop for photos.
        resize_first: Whether training images get that resizing before their crop.
        resize: "crop" keeps a photo's proportions. "stretch" keeps all of it, as
            `keras.utils.image_dataset_from_directory` does.
    """

    margin: float = 1.0
    augmentation: tuple[str, ...] | None = None
    resize_first: bool = False
    resize: str = "crop"

    def resizing(self, resize: str | None) -> Geometry:
        """This geometry, or one that resizes in another way."""
        if resize not in (None, *RESIZINGS):
            raise ValueError(checks.unknown("`resize`", resize, RESIZINGS))
        return dataclasses.replace(self, resize=resize or self.resize)

    def augmenting(self, augmentation: Any) -> Geometry:
        """This geometry, or one with other steps: a name, a list of them or "none"."""
        if augmentation is None:
            return self
        is_list = isinstance(augmentation, list | tuple)
        steps = augmentation if is_list else [augmentation]
        for step in steps:
            checks.choice("augmentation", step, (*AUGMENTATIONS, "none"))
        if "shift" in steps and "crop" in steps:
            raise ValueError("`augmentation` takes 'shift' or 'crop', but not both.")
        chosen = tuple(step for step in AUGMENTATIONS if step in steps)
        return dataclasses.replace(self, augmentation=chosen)

    def decoded_size(self, size: int) -> int:
        """The size to decode a photo for. Keras's loader reads every pixel."""
        return _LARGER_THAN_ANY_PHOTO if self.resize == "stretch" else size

    def batch(
        self,
        records: tf.Tensor,
        decode: Decode | None,
        size: tuple[int, int],
        seed: tf.Tensor | None,
        rows: slice = slice(None),
    ) -> tf.Tensor:
        """Float images [batch, *size, channels], augmented if given a seed.

        With `rows`, only those are made, just as they would be in the whole batch.
        """
        count, records = tf.shape(records)[0], records[rows]
        is_photo = decode is not None and max(size) > _LARGEST_SHIFTED_SIZE
        usual = ("crop" if is_photo else "shift", "flip")
        steps = usual if self.augmentation is None else self.augmentation
        steps, read = () if seed is None else steps, decode or tf.identity
        if "crop" in steps:
            seeds = tf.random.split(seed, count)[rows]
            return _each(
                lambda x: self._random(read(x[0]), size, x[1], "flip" in steps),
                (records, seeds),
            )
        images = records
        if decode is not None or records.shape[1:3] != size:
            images = _each(lambda x: self.fit(read(x), *size), records)
        if steps:
            draws = tf.random.stateless_uniform((3, count, 1), seed)[:, rows]
            images = _shift_and_flip(images, draws, "shift" in steps, "flip" in steps)
        return tf.cast(images, tf.float32)

    def fit(self, image: tf.Tensor, height: int, width: int) -> tf.Tensor:
        """One image at its size for evaluation, as floats."""
        covering = self._covering(image, height, width)
        cropped = tf.image.resize_with_crop_or_pad(covering, height, width)
        return tf.ensure_shape(cropped, (height, width, image.shape[-1]))

    def _covering(self, image: tf.Tensor, height: int, width: int) -> tf.Tensor:
        if self.resize == "stretch":
            return tf.image.resize(image, (height, width), "bilinear")
        sides = tf.cast(tf.shape(image)[:2], tf.float32)
        scaled = tf.maximum(
            sides * round(height * self.margin) / sides[0],
            sides * round(width * self.margin) / sides[1],
        )
        return _resize(image, tf.cast(tf.round(scaled), tf.int32))

    def _random(
        self, image: tf.Tensor, size: tuple[int, int], seed: tf.Tensor, flips: bool
    ) -> tf.Tensor:
        """The random crop of Szegedy et al. 2015, and a random flip."""
        crop_seed, flip_seed = tf.unstack(tf.random.split(seed))
        if self.resize_first or self.resize == "stretch":
            image = self._covering(image, *size)
        corner, extent, _ = tf.image.stateless_sample_distorted_bounding_box(
            tf.shape(image),
            tf.zeros((1, 0, 4)),
            crop_seed,
            min_object_covered=0.0,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.08, 1.0),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        # The sampler returns the whole image when no attempt fits.
        cropped = tf.cond(
            tf.reduce_all(extent[:2] == tf.shape(image)[:2]),
            lambda: self.fit(image, *size),
            lambda: _resize(tf.slice(image, corner, extent), size),
        )
        cropped = tf.ensure_shape(cropped, (*size, image.shape[-1]))
        if not flips:
            return cropped
        return tf.image.stateless_random_flip_left_right(cropped, flip_seed)


def _each(function: Callable[..., tf.Tensor], elements: object) -> tf.Tensor:
    return tf.map_fn(function, elements, fn_output_signature=tf.float32)


def _resize(image: tf.Tensor, sides: object) -> tf.Tensor:
    resized = tf.image.resize(image, sides, "bicubic", antialias=True)
    # Bicubic overshoots. Floats may be scaled already, and so lie outside 0 to 255.
    low, high = 0, 255
    if image.dtype != tf.uint8:
        values = tf.cast(image, tf.float32)
        low = tf.minimum(tf.reduce_min(values), low)
        high = tf.maximum(tf.reduce_max(values), high)
    return tf.clip_by_value(resized, low, high)


def _shift_and_flip(
    images: tf.Tensor, draws: tf.Tensor, shifts: bool, flips: bool
) -> tf.Tensor:
    """Pads an eighth with zeros, then crops and flips each image by its `draws`.

    It works on a whole batch, which is several times faster than one by one.
    """
    height, width = images.shape[1:3]
    pad = min(height, width) // 8 if shifts else 0
    padded = tf.pad(images, [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    top, left = tf.unstack(tf.cast(draws[:2] * (2 * pad + 1), tf.int32))
    steps = tf.range(width)
    columns = left + tf.where(draws[2] < 0.5, steps, steps[::-1] if flips else steps)
    rows = tf.gather(padded, top + tf.range(height), axis=1, batch_dims=1)
    return tf.ensure_shape(tf.gather(rows, columns, axis=2, batch_dims=1), images.shape)
