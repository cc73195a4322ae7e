"""What `--data` can name: an array file, a folder of photos, or a dataset."""

import dataclasses
import pathlib
import sys
import zipfile
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from PIL import Image, ImageOps

from unitprune import checks
from unitprune.data import folder, photos
from unitprune.data.datasets import get_datasets
from unitprune.data.scaling import find_scaling
from unitprune.data.sources import SOURCES
from unitprune.graph.signature import graph_ends

_INPUT_KEYS = ("x", "images", "inputs", "data", "features", "x_train", "arr_0")
_LABEL_KEYS = ("y", "labels", "targets", "y_train", "arr_1")
_USUAL_COUNT = 1024
_BATCH = 32


@dataclasses.dataclass(frozen=True)
class Reader:
    """Opens data for one model.

    Attributes:
        model: The model.
        scaling: Of photos, which need it; or in place of a dataset's own.
        image_size: The side of an image, if the model leaves it open.
        data_dir: A dataset's folder.
        count: How many photos or dataset examples to draw, if not 1024.
        seed: For that draw.
    """

    model: keras.Model
    scaling: str | None = None
    image_size: int | None = None
    data_dir: str | None = None
    count: int | None = None
    seed: int = 8

    def examples(self, source: str) -> Any:
        """Examples to fit on. A dataset gives some of its training split."""
        return self._open(source, "subset_val")

    def training(self, source: str) -> Any:
        """All examples, shuffled. A dataset gives its training split, augmented."""
        return dataclasses.replace(self, count=sys.maxsize)._open(
            source, "dataset_train"
        )

    def validation(self, source: str) -> Any:
        """All of some labelled data. A dataset gives its test split."""
        return self._open(source, "dataset_test")

    def blank(self) -> Any:
        """Two examples of ones if the model leaves its size open, or else None."""
        if not any(None in x.shape[1:] for x in self._declared):
            return None
        if self.image_size is None:
            raise ValueError(
                "The model leaves its input size open. Give --data, or --image_size "
                "for every open size."
            )
        checks.integers(1, image_size=self.image_size)
        shapes = (
            [2, *(n or self.image_size for n in x.shape[1:])] for x in self._declared
        )
        return list(map(np.ones, shapes)), None

    def _open(self, source: str, part: str) -> Any:
        path = pathlib.Path(source).expanduser()
        if path.is_dir():
            return self._photos(path, labelled=part == "dataset_test")
        if path.is_file():
            return self._arrays(path)
        if source not in SOURCES:
            raise FileNotFoundError(
                f"{source!r} is not a file, a folder or a dataset. Give a .npy or .npz "
                f"file, a folder of photos, or one of {', '.join(SOURCES)}."
            )
        resizable = SOURCES[source].resizable
        datasets = get_datasets(
            source,
            val_size=self.count or _USUAL_COUNT,
            val_disjoint=False,
            data_dir=self.data_dir,
            seed=self.seed,
            image_size=self.image_size
            or (self._declared[0].shape[1] if resizable else None),
            scaling=self.scaling,
        )
        return datasets[0] if part == "dataset_train" else datasets.streamed(part)

    @property
    def _declared(self) -> list[keras.KerasTensor]:
        return keras.tree.flatten(graph_ends(self.model)[0])

    def _arrays(self, path: pathlib.Path) -> Any:
        try:
            loaded = np.load(path, mmap_mode="r", allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            with loaded:
                arrays = {name.lower(): loaded[name] for name in loaded.files}
        except (EOFError, ValueError, zipfile.BadZipFile):
            raise ValueError(
                f"{path} is not a whole .npy or .npz file of numbers. Pickled objects "
                "are never loaded: save plain arrays with `np.save` or `np.savez`."
            ) from None
        names = [x.name.lower() for x in self._declared]
        if not set(names) <= set(arrays):
            usual = [key for key in _INPUT_KEYS if key in arrays]
            single = usual[:1] or (list(arrays) if len(arrays) == 1 else [])
            if len(names) > 1 or not single:
                raise ValueError(
                    f"Cannot tell the inputs among the arrays {list(arrays)} in "
                    f"{path}. Name them {names}, or name a single one `x`; labels are "
                    "`y`."
                )
            names = single
        labels = next(
            (arrays[k] for k in _LABEL_KEYS if k in arrays and k not in names), None
        )
        return [arrays[name] for name in names], labels

    def _photos(self, path: pathlib.Path, labelled: bool) -> "_Photos":
        if self.scaling is None:
            raise ValueError(
                "A folder of photos needs --scaling, as the model was trained: "
                "symmetric (-1 to 1), unit (0 to 1), raw (0 to 255), imagenet or vgg."
            )
        shape = self._image_shape()
        if labelled:
            classes = folder.list_classes(path).values()
            paths, labels = zip(
                *((p, i) for i, each in enumerate(classes) for p in each), strict=True
            )
        else:
            found = folder.list_photos(path)
            order = np.random.default_rng(self.seed).permutation(len(found))
            paths, labels = (
                tuple(found[i] for i in order[: self.count or _USUAL_COUNT]),
                (),
            )
        folder.verify(paths)
        return _Photos(paths, labels, shape, find_scaling(self.scaling, shape[-1]))

    def _image_shape(self) -> tuple[int, ...]:
        checks.optional_integers(1, image_size=self.image_size)
        shapes = [x.shape[1:] for x in self._declared]
        if len(shapes) > 1 or len(shapes[0]) != 3 or shapes[0][-1] not in (1, 3):
            raise ValueError(
                f"The model takes {shapes}, not one grey or RGB image. Give its data "
                "as a .npy or .npz file."
            )
        shape = tuple(size or self.image_size or 0 for size in shapes[0])
        if 0 in shape:
            raise ValueError("The model leaves its image size open. Give --image_size.")
        return shape


class _Photos(keras.utils.PyDataset):
    """Batches of photos, resized to cover the model's input and cropped centrally."""

    def __init__(
        self,
        paths: Sequence[pathlib.Path],
        labels: Sequence[int],
        shape: tuple[int, ...],
        scale: Any,
    ) -> None:
        super().__init__()
        self._paths, self._labels, self._shape, self._scale = (
            paths,
            labels,
            shape,
            scale,
        )

    def __len__(self) -> int:
        return -(-len(self._paths) // _BATCH)

    def __getitem__(self, index: int) -> Any:
        rows = slice(index * _BATCH, (index + 1) * _BATCH)
        x = np.asarray(self._scale(np.stack(list(map(self._read, self._paths[rows])))))
        return (x, np.array(self._labels[rows])) if self._labels else x

    def _read(self, path: pathlib.Path) -> np.ndarray:
        height, width, channels = self._shape
        image = Image.fromarray(photos.decode(path.read_bytes(), max(height, width)))
        image = ImageOps.fit(image, (width, height)).convert(
            "L" if channels == 1 else "RGB"
        )
        return np.asarray(image, np.float32).reshape(self._shape)
