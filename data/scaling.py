"""From pixels (0 to 255, RGB) to what a model takes."""

from __future__ import annotations

from collections.abc import Callable

from unitprune.utils import checks
from unitprune.utils.lazy_tensorflow import tf

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_VGG_MEAN_BGR = (103.939, 116.779, 123.68)


def vgg_hook(images: tf.Tensor) -> tf.Tensor:
    """From RGB in [0, 1] to the centred BGR pixels that VGG was trained on."""
    return tf.reverse(images * 255, axis=[-1]) - _VGG_MEAN_BGR


SCALINGS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "symmetric": lambda x: x / 127.5 - 1,
    "unit": lambda x: x / 255,
    "raw": lambda x: x,
    "imagenet": lambda x: (x / 255 - _IMAGENET_MEAN) / _IMAGENET_STD,
    # Looked up at each use, so that the hook can be patched.
    "vgg": lambda x: vgg_hook(x / 255),
}


def find_scaling(name: str, channels: int) -> Callable[[tf.Tensor], tf.Tensor]:
    """The scaling of this name, for images with so many channels."""
    checks.choice("scaling", name, SCALINGS)
    if channels != 3 and name in ("imagenet", "vgg"):
        raise ValueError(f"The scaling {name!r} is for colour images, not grey ones.")
    return SCALINGS[name]
