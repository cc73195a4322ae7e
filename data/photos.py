"""Decodes photos as a viewer shows them."""

import io
import pathlib
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

# Pillow could open more, but some of its formats start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_READABLE = ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .avif"
# Photos too: leaving them out silently would lose data.
_UNREADABLE = ".heic .heif .jxl .jp2 .dng .cr2 .cr3 .nef .arw .raf .orf .rw2"
_SUFFIXES = frozenset(f"{_READABLE} {_UNREADABLE}".split())

_UNSIGNED, _WHITE_IS_ZERO = 1, 0  # TIFF's codes for a sample format and a grey scale.


class PixelRangeError(ValueError):
    """An image does not say which of its values are black and white."""


def is_photo(path: pathlib.Path) -> bool:
    """Whether a file's name says that it is an image."""
    return path.suffix.lower() in _SUFFIXES


def decode(content: bytes, size: int) -> np.ndarray:
    """Upright RGB pixels, as uint8 [height, width, 3]. Transparency turns white.

    A JPEG that is far larger than `size` is decoded at a smaller scale.
    """
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    with Image.open(io.BytesIO(content), formats=formats) as opened:
        tags = dict(getattr(opened, "tag_v2", {}))
        opened.draft("RGB", (2 * size, 2 * size))
        image = _in_8_bits(ImageOps.exif_transpose(opened), tags)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


def _in_8_bits(image: Image.Image, tiff_tags: dict[int, Any]) -> Image.Image:
    """Scales deep grey images down. Pillow would clip them at 255, or wrap them."""
    bits = int(np.max(tiff_tags.get(ExifTags.Base.BitsPerSample, 16)))
    sample_format = np.max(tiff_tags.get(ExifTags.Base.SampleFormat, _UNSIGNED))
    if image.mode == "F" or bits > 16 or sample_format != _UNSIGNED:
        raise PixelRangeError("Its pixels are floats, signed or 32-bit.")
    if not image.mode.startswith("I"):
        return image
    pixels = (np.asarray(image) >> (bits - 8)).astype(np.uint8)
    inverted = tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    return Image.fromarray(255 - pixels if inverted else pixels)
