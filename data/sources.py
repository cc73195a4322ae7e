"""The table of datasets. Adding one is one entry."""

import dataclasses
import functools
from collections.abc import Callable

from unitprune.data import catalog, digits, folder
from unitprune.data.geometry import Geometry
from unitprune.data.split import Splits
from unitprune.utils import checks


class UnknownDatasetError(ValueError, AssertionError):
    """No dataset has this name."""


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a dataset comes from, and how its images are prepared.

    Attributes:
        open: From `data_dir` and the image size to the splits.
        classes: The number of classes, or None if only the data can tell.
        size: The default side of an image.
        scaling: The default scaling, a key of `SCALINGS`.
        geometry: How images reach their size.
        resizable: Whether another size may be chosen.
        channels: The number of channels.
    """

    open: Callable[[str | None, int], Splits]
    classes: int | None
    size: int
    scaling: str
    geometry: Geometry
    resizable: bool = True
    channels: int = 3


_cifar10 = functools.partial(catalog.open_tfds, "cifar10", "test", small=True)
_imagenet = functools.partial(catalog.open_tfds, "imagenet2012", "validation")
_birds = functools.partial(catalog.open_tfds, "caltech_birds2011", "test")
_MARGIN = 256 / 224

SOURCES = {
    "cifar10": Source(_cifar10, 10, 32, "symmetric", Geometry(), resizable=False),
    "imagenet": Source(_imagenet, 1000, 224, "imagenet", Geometry(_MARGIN)),
    "imagenet_vgg": Source(_imagenet, 1000, 224, "vgg", Geometry(_MARGIN)),
    "cub200": Source(_birds, 200, 224, "vgg", Geometry(_MARGIN, resize_first=True)),
    "digits": Source(
        digits.open_digits,
        classes=10,
        size=8,
        scaling="symmetric",
        geometry=Geometry(augment=False),
        resizable=False,
        channels=1,
    ),
    "folder": Source(folder.open_folder, None, 224, "symmetric", Geometry()),
}


def find_source(name: str) -> Source:
    """The table's entry for a dataset."""
    if not isinstance(name, str) or name not in SOURCES:
        raise UnknownDatasetError(checks.unknown("dataset", name, SOURCES))
    return SOURCES[name]
