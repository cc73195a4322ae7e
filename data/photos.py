"""Decodes photos as a viewer shows them."""

import io
import pathlib

import numpy as np
from PIL import Image, ImageOps

# Pillow could open more, but some of its formats start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_READABLE = ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .avif"
# Photos too: leaving them out silently would lose data.
_UNREADABLE = ".heic .heif .jxl .jp2 .dng .cr2 .cr3 .nef .arw .raf .orf .rw2"
_SUFFIXES = frozenset(f"{_READABLE} {_UNREADABLE}".split())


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
        opened.draft("RGB", (2 * size, 2 * size))
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit values at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))
