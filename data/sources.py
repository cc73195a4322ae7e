"""The table of named datasets, and the sources of all others."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable
from typing import Any

from unitprune.data import catalog, digits, folder, own
from unitprune.data.catalog import UnknownDatasetError
from unitprune.data.geometry import Geometry
from unitprune.data.split import Splits
from unitprune.utils import checks, files

# A name in the table or in TFDS, an .npz file, or a function that gives two splits.
Dataset = files.PathLike | Callable[[], Any]

_PHOTO_SIZE = 224
_TFDS_NAME = r"[a-z]\w*(/[\w.+-]+)?(:[\d.*]+)?"


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a dataset comes from, and how its images are prepared.

    Attributes:
        open: From `data_dir` and the image size to the splits.
        classes: The number of classes, or None if only the data can tell.
        size: The default side of an image, for images whose sizes vary.
        scaling: The default scaling, a key of `SCALINGS`. None leaves it to the data.
        geometry: How images reach their size.
        resizable: Whether another size may be chosen.
        channels: The number of channels, if `classes` is known.
    """

    open: Callable[[str | None, int], Splits]
    classes: int | None
    size: int
    scaling: str | None
    geometry: Geometry
    resizable: bool = True
    channels: int = 3


_cifar10 = functools.partial(catalog.open_tfds, "cifar10")
_imagenet = functools.partial(catalog.open_tfds, "imagenet2012")
_birds = functools.partial(catalog.open_tfds, "caltech_birds2011")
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
        geometry=Geometry(augmentation=()),
        resizable=False,
        channels=1,
    ),
    "folder": Source(folder.open_folder, None, 224, "symmetric", Geometry()),
}


def name_of(dataset: Any) -> Any:
    """What a run folder calls a dataset: a file by its name, a function as `@name`."""
    if callable(dataset):
        return f"@{getattr(dataset, '__name__', type(dataset).__name__)}"
    return os.path.basename(dataset) if is_npz(dataset) else dataset


def is_npz(dataset: Any) -> bool:
    """Whether a dataset is given as an .npz file."""
    is_path = isinstance(dataset, str | os.PathLike)
    return is_path and os.fspath(dataset).lower().endswith(".npz")


def locate(dataset: Dataset, data_dir: files.PathLike | None) -> str | None:
    """The absolute folder that a dataset is read from. None means TFDS's default."""
    place = data_dir and os.path.expanduser(data_dir)
    if not callable(dataset) and is_npz(dataset):
        path = os.path.expanduser(dataset)
        if place and not os.path.isfile(path):
            beside = os.path.join(place, os.path.basename(path))
            path = beside if os.path.isfile(beside) else os.path.join(place, path)
        place = os.path.dirname(path) or "."
    return os.path.abspath(place) if place and "://" not in place else place or None


def find_source(dataset: Any) -> Source:
    """Where a dataset comes from. Nothing is opened yet."""
    name = name_of(dataset)
    if callable(dataset):
        opener = functools.partial(own.open_function, dataset)
    elif is_npz(dataset):
        opener = functools.partial(own.open_npz, name)
    elif isinstance(name, str) and name in SOURCES:
        return SOURCES[name]
    elif isinstance(name, str) and name.startswith("@"):
        raise ValueError(
            f"The data comes from the function {name}, and a run folder holds no code. "
            f"Import its module, and bind `get_datasets.dataset_name = {name}`, "
            "without quotes."
        )
    elif isinstance(name, str) and re.fullmatch(_TFDS_NAME, name):
        opener = functools.partial(_open_any_tfds, name)
    else:
        raise _unknown(name)
    # Only the user knows whether a flip or a shift keeps these images' classes.
    return Source(opener, None, _PHOTO_SIZE, None, Geometry(augmentation=()))


def _open_any_tfds(name: str, data_dir: str | None, size: int) -> Splits:
    try:
        return catalog.open_tfds(name, data_dir, size)
    except UnknownDatasetError:
        raise _unknown(name) from None


def _unknown(name: Any) -> UnknownDatasetError:
    return UnknownDatasetError(
        f"{checks.unknown('dataset', name, SOURCES)} Or give a name in TFDS, an .npz "
        "file, or a function that returns two `tf.data` splits."
    )
