"""A folder of photos: `train/<class>/`, and `test/<class>/` or `val/<class>/`."""

from __future__ import annotations

import concurrent.futures
import logging
import os
import pathlib
import unicodedata
from collections.abc import Sequence

import numpy as np
from PIL import Image

from unitprune.data import photos
from unitprune.data import split as splits
from unitprune.utils import checks, files, progress
from unitprune.utils.lazy_tensorflow import tf

_SYSTEM_FILES = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")
_LAYOUT = "train/<class>/, and test/<class>/ or val/<class>/"

Classes = dict[str, list[pathlib.Path]]


def open_folder(data_dir: str | None, size: int) -> splits.Splits:
    """Lists a folder's photos and decodes each once, so none fails in mid-run."""
    if data_dir is None or not os.path.isdir(data_dir):
        raise ValueError(
            f"The `folder` dataset needs `get_datasets.data_dir` to be a folder that "
            f"holds {_LAYOUT}, got {data_dir!r}."
        )
    root = pathlib.Path(data_dir)
    train = list_classes(_find(root, ("train",)))
    test = list_classes(_find(root, splits.TEST_NAMES))
    if train.keys() != test.keys():
        raise ValueError(
            f"The splits in {root} have different classes, so their labels would not "
            "agree. Only in train: "
            f"{checks.listing(sorted(train.keys() - test)) or 'none'}. Only in the "
            f"other: {checks.listing(sorted(test.keys() - train)) or 'none'}. Give "
            "both the same class folders."
        )
    test = {name: test[name] for name in train}
    paths = [p for classes in (train, test) for each in classes.values() for p in each]
    digests = verify(paths)
    return splits.Splits(
        _split(train, digests, size), _split(test, digests, size), tuple(train)
    )


def _visible(folder: pathlib.Path) -> list[pathlib.Path]:
    return sorted(
        path
        for path in folder.iterdir()
        if not path.name.startswith(".") and path.name.lower() not in _SYSTEM_FILES
    )


def _find(root: pathlib.Path, names: tuple[str, ...]) -> pathlib.Path:
    folders = [path for path in _visible(root) if path.is_dir()]
    for name in names:
        found = [path for path in folders if path.name.lower() == name]
        if len(found) > 1:
            raise ValueError(
                f"{root} has both {found[0].name} and {found[1].name}. Keep one."
            )
        if found:
            return found[0]
    raise ValueError(
        f"{root} has no folder named {' or '.join(names[:2])}. It must hold {_LAYOUT}."
    )


def _files(folder: pathlib.Path) -> list[pathlib.Path]:
    return [f for p in _visible(folder) for f in (_files(p) if p.is_dir() else [p])]


def list_classes(folder: pathlib.Path, allow_empty: bool = False) -> Classes:
    """Each class's photos by its name, in the order of Keras's loader's labels."""
    entries = _visible(folder)
    loose = [path.name for path in entries if path.is_file() and photos.is_photo(path)]
    folders = sorted(filter(pathlib.Path.is_dir, entries), key=lambda path: path.name)
    if loose or not folders:
        raise ValueError(
            f"{folder} must hold one folder for each class, with every photo inside "
            f"one. Photos outside: {checks.listing(loose) or 'none'}."
        )
    for path in filter(pathlib.Path.is_dir, folder.iterdir()):
        if path.name.lower() in _SYSTEM_FILES and path.name < folders[-1].name:
            raise ValueError(
                f"{path} is no class, but Keras's loader would count it as one and "
                "shift the labels after it. Remove it. If the model was trained with "
                "it there, put an empty folder in its place in the sorted order."
            )
    classes = {}
    for path in folders:
        # macOS stores an accent apart from its letter, and other systems do not.
        name = unicodedata.normalize("NFC", path.name)
        if name in classes:
            raise ValueError(
                f"{folder} has two folders named {name!r}, whose accents are encoded "
                "differently. Merge them."
            )
        classes[name] = list_photos(path) if _files(path) or not allow_empty else []
    if not any(classes.values()):
        raise ValueError(f"{folder} holds no photos. Add some to its class folders.")
    return classes


def list_photos(folder: pathlib.Path) -> list[pathlib.Path]:
    """The photos in and below a folder, which must have some."""
    found = _files(folder)
    if skipped := [path for path in found if not photos.is_photo(path)]:
        logging.getLogger(__name__).warning(
            "Skipping files that are not images: %s", checks.listing(skipped)
        )
    if len(skipped) == len(found):
        raise ValueError(f"{folder} holds no photos. Add some, or remove the folder.")
    return list(filter(photos.is_photo, found))


def _digest(path: pathlib.Path) -> str | None:
    try:
        content = path.read_bytes()
        photos.decode(content, size=1)
    except photos.PixelRangeError as error:
        raise ValueError(
            f"Cannot tell black and white in {path}. {error} Convert such files to 8 "
            "or 16 unsigned bits, or give their values, scaled as the model takes "
            "them, in a .npy or .npz file."
        ) from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None
    return files.digest([content])


def verify(paths: Sequence[pathlib.Path]) -> dict[pathlib.Path, str | None]:
    """Decodes each photo, and returns its digest. Names all that cannot be read."""
    digests = {}
    with (
        concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool,
        progress.if_slow("checking photos", len(paths), "file") as bar,
    ):
        for path, digest in zip(paths, pool.map(_digest, paths), strict=True):
            digests[path] = digest
            bar.advance()
    if unreadable := [path for path, digest in digests.items() if digest is None]:
        raise ValueError(
            f"Cannot read {len(unreadable)} image file(s): "
            f"{checks.listing(unreadable)}. They are damaged, too large, or in a "
            "format such as HEIC. Convert them to JPEG or PNG, or remove them."
        )
    return digests


def _split(
    classes: Classes, digests: dict[pathlib.Path, str | None], size: int
) -> splits.Split:
    listed = [(p, label) for label, each in enumerate(classes.values()) for p in each]
    # Mixed once and for all, so that a subset is not all of one class.
    listed = [listed[i] for i in np.random.RandomState(0).permutation(len(listed))]
    names = tf.constant([os.fsencode(path) for path, _ in listed])
    labels = tf.constant([label for _, label in listed], tf.int64)

    def records(start: int, number: int) -> tf.data.Dataset:
        rows = slice(start, start + number)
        return tf.data.Dataset.from_tensor_slices((names[rows], labels[rows]))

    def decode(name: tf.Tensor) -> tf.Tensor:
        image = tf.numpy_function(
            lambda content: photos.decode(content, size),
            [tf.io.read_file(name)],
            tf.uint8,
            stateful=False,
        )
        return tf.ensure_shape(image, (None, None, 3))

    def fingerprint() -> str:
        return files.digest((digests[path], label) for path, label in listed)

    return splits.Split(len(listed), records, decode, fingerprint)
