"""The models and images of the one-shot benchmark.

The data folder holds `cifar10/train/<class>/` and `cifar10/test/<class>/`, and
`imagenet/calibration/` and `imagenet/evaluation/` (one image of each class, in the
order of the labels). The ImageNet models need keras-hub, and so Keras 3.15.
"""

import pathlib
from typing import NamedTuple

import keras
import numpy as np
from PIL import Image

from unitprune.data.scaling import SCALINGS

CALIBRATION_SIZE = 1000
BUDGETS = {"resnet56": (0.5, 0.4), "resnet18": (0.667, 0.5), "resnet50": (0.667, 0.5)}


class Case(NamedTuple):
    """A trained model, images to fit on, and labelled images to evaluate on."""

    model: keras.Model
    calibration: np.ndarray
    images: np.ndarray
    labels: np.ndarray


def read(paths: list[pathlib.Path], scaling: str) -> np.ndarray:
    """Square images of one size, scaled."""
    images = np.empty((len(paths), *Image.open(paths[0]).size, 3), np.float32)
    for image, path in zip(images, paths, strict=True):
        image[:] = SCALINGS[scaling](np.float32(Image.open(path).convert("RGB")))
    return images


def from_hub(name: str) -> keras.Model:
    """timm's "resnet18" or "resnet50"."""
    import keras_hub

    preset = f"hf://timm/{name}.a1_in1k"
    return keras_hub.models.ImageClassifier.from_preset(preset, preprocessor=None)


def load(name: str, data: pathlib.Path, resnet56: pathlib.Path) -> Case:
    """One of `BUDGETS`."""
    if name == "resnet56":
        train, test = (sorted(data.glob(f"cifar10/{x}/*/*")) for x in ("train", "test"))
        chosen = np.random.default_rng(0).permutation(len(train))[:CALIBRATION_SIZE]
        return Case(
            keras.saving.load_model(resnet56, compile=False),
            read([train[index] for index in chosen], "symmetric"),
            read(test, "symmetric"),
            np.unique([path.parent.name for path in test], return_inverse=True)[1],
        )
    calibration, evaluation = (
        read(sorted(data.glob(f"imagenet/{x}/*")), "imagenet")
        for x in ("calibration", "evaluation")
    )
    return Case(from_hub(name), calibration, evaluation, np.arange(len(evaluation)))
