"""What `--data` can name: an array file, a folder of photos, or a dataset."""

from __future__ import annotations

import dataclasses
import math
import pathlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from unitprune.data import arrays, folder, photos
from unitprune.data.datasets import DatasetInfo, get_datasets
from unitprune.data.geometry import Geometry
from unitprune.data.scaling import find_scaling
from unitprune.data.sources import SOURCES
from unitprune.inputs.signature import graph_ends
from unitprune.utils import checks
from unitprune.utils.lazy_tensorflow import tf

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
        resize: "stretch" or "crop". By default photos are resized as they were in
            the model's run, or else stretched, as Keras's loader does.
        trained: The data of the model's run, if it comes from a run folder.
    """

    model: keras.Model
    scaling: str | None = None
    image_size: int | None = None
    data_dir: str | None = None
    count: int | None = None
    seed: int = 8
    resize: str | None = None
    trained: DatasetInfo | None = None

    def examples(self, source: str) -> Any:
        """Examples to fit on. A dataset gives some of its training split."""
        return self._open(source, "subset_val")

    def training(self, source: str) -> Any:
        """All examples, shuffled. A dataset gives its training split, augmented."""
        unlimited = dataclasses.replace(self, count=sys.maxsize)
        return unlimited._open(source, "dataset_train")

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
            return arrays.read_arrays(path, self.model, part == "dataset_test")
        if source not in SOURCES:
            raise FileNotFoundError(
                f"{source!r} is not a file, a folder or a dataset. Give a .npy or .npz "
                f"file, a folder of photos, or one of {', '.join(SOURCES)}."
            )
        model_size = self._declared[0].shape[1] if SOURCES[source].resizable else None
        as_trained = self.trained or source == "folder"
        datasets = get_datasets(
            source,
            val_size=self.count or _USUAL_COUNT,
            val_disjoint=False,
            data_dir=self.data_dir,
            seed=self.seed,
            image_size=self.image_size or model_size,
            scaling=self.scaling,
            resize=self._geometry.resize if as_trained else self.resize,
            channels=self.trained.image_shape[2] if self.trained else None,
        )
        if source == "folder" and part == "dataset_test":
            names = datasets.info.class_names
            if self._label_order(self.data_dir, names) != list(names):
                raise ValueError(
                    f"The class folders in {self.data_dir} sort in another order than "
                    "in the model's run. Give its test folder as --validation_data."
                )
        return datasets[0] if part == "dataset_train" else datasets.streamed(part)

    @property
    def _declared(self) -> list[keras.KerasTensor]:
        return keras.tree.flatten(graph_ends(self.model)[0])

    @property
    def _geometry(self) -> Geometry:
        if self.trained is None:
            return Geometry().resizing(self.resize or "stretch")
        source = SOURCES.get(self.trained.name)
        geometry = source.geometry if source else Geometry()
        return geometry.resizing(self.resize or self.trained.resize)

    def _photos(self, path: pathlib.Path, labelled: bool) -> _Photos:
        if self.scaling is None:
            raise ValueError(
                "A folder of photos needs --scaling, as the model was trained: "
                "symmetric (-1 to 1), unit (0 to 1), raw (0 to 255), imagenet or vgg."
            )
        shape = self._image_shape()
        scale, geometry = find_scaling(self.scaling, shape[-1]), self._geometry
        if labelled:
            classes = folder.list_classes(path, allow_empty=True)
            names = self._label_order(path, list(classes))
            paths = [each for name in names for each in classes[name]]
            labels = [i for i, name in enumerate(names) for _ in classes[name]]
        else:
            found = folder.list_photos(path)
            order = np.random.default_rng(self.seed).permutation(len(found))
            paths, labels = [found[i] for i in order[: self.count or _USUAL_COUNT]], []
        folder.verify(paths)
        return _Photos(paths, labels, shape, geometry, scale)

    def _label_order(self, place: object, names: Sequence[str]) -> list[str]:
        """Class folders in the order of the model's outputs, which they must match."""
        outputs = graph_ends(self.model)[1]
        if outputs is None:
            outputs = self.model(np.zeros((1, *self._image_shape()), np.float32))
        widths = [x.shape[-1] for x in keras.tree.flatten(outputs)]
        # One output tells two classes apart.
        if len(names) not in [2 if width == 1 else width for width in widths]:
            raise ValueError(
                f"{place} has {len(names)} class folders ({checks.listing(names)}), "
                f"but the model has {checks.listing(widths)} output(s), so the labels "
                "would not be the model's. Give one folder for each class that it was "
                "trained on. That of a class with no photos may be empty."
            )
        if self.trained and set(names) == set(self.trained.class_names):
            return list(self.trained.class_names)
        if self.trained and self.trained.name == "folder":
            raise ValueError(
                "The model was trained on the classes "
                f"{checks.listing(self.trained.class_names)}, but {place} has "
                f"{checks.listing(names)}. Name its folders as in training."
            )
        return list(names)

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
    """Batches of photos, decoded, resized and scaled as a dataset's are."""

    def __init__(
        self,
        paths: Sequence[pathlib.Path],
        labels: Sequence[int],
        shape: tuple[int, ...],
        geometry: Geometry,
        scale: Callable[[tf.Tensor], tf.Tensor],
    ) -> None:
        super().__init__()
        self._paths, self._labels = paths, labels
        self._size = geometry.decoded_size(max(shape[:2]))

        def prepare(pixels: tf.Tensor) -> tf.Tensor:
            image = geometry.fit(pixels, *shape[:2])
            return scale(tf.image.rgb_to_grayscale(image) if shape[2] == 1 else image)

        any_photo = tf.TensorSpec((None, None, 3), tf.uint8)
        self._prepare = tf.function(prepare, [any_photo], autograph=False)

    def __len__(self) -> int:
        return math.ceil(len(self._paths) / _BATCH)

    def __getitem__(self, index: int) -> Any:
        rows = slice(index * _BATCH, (index + 1) * _BATCH)
        x = np.stack([self._read(path) for path in self._paths[rows]])
        return (x, np.array(self._labels[rows])) if self._labels else x

    def _read(self, path: pathlib.Path) -> np.ndarray:
        return self._prepare(photos.decode(path.read_bytes(), self._size)).numpy()
