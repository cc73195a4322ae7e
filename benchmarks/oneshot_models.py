"""The models and images of the one-shot benchmark.

The data folder holds `cifar10/train/<class>/` and `cifar10/test/<class>/`, and
`imagenet/calibration/` and `imagenet/evaluation/` (one image of each class, in the
order of the labels). The ImageNet models need keras-hub, and so Keras 3.15.
"""

import pathlib
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import layers
from PIL import Image

from unitprune.data.scaling import SCALINGS

CALIBRATION_SIZE = 1000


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


PRETRAINED = {
    "mobilenet": ("hf://timm/mobilenetv3_small_100.lamb_in1k", "imagenet", 1000),
    "vit": ("hf://google/vit-base-patch16-224", "symmetric", 250),
}


def pretrained(name: str, data: pathlib.Path) -> Case:
    """An ImageNet model, with as many images to fit on as to evaluate on."""
    import keras_hub

    preset, scaling, count = PRETRAINED[name]
    calibration, images = (
        read(sorted(data.glob(f"imagenet/{part}/*"))[:: 1000 // count], scaling)
        for part in ("calibration", "evaluation")
    )
    model = keras_hub.models.ImageClassifier.from_preset(preset, preprocessor=None)
    return Case(model, calibration, images, np.arange(1000)[:: 1000 // count])


def unet() -> keras.Model:
    """Takes the noise out of an image."""
    x = inputs = keras.Input((32, 32, 3))
    skips = []
    for width in (16, 32):
        skips.append(layers.Conv2D(width, 3, padding="same", activation="relu")(x))
        x = layers.MaxPooling2D()(skips[-1])
    x = layers.Conv2D(64, 3, padding="same", activation="relu")(x)
    for width in (32, 16):
        x = layers.Concatenate()([layers.Conv2DTranspose(width, 2, 2)(x), skips.pop()])
        x = layers.Conv2D(width, 3, padding="same", activation="relu")(x)
    return keras.Model(inputs, layers.Conv2D(3, 1)(x))


def by_rows(*body: keras.Layer) -> keras.Model:
    """Classifies an image as a sequence of its rows."""
    first = keras.Input((32, 32, 3)), layers.Reshape((32, 96))
    return keras.Sequential([*first, *body, layers.Dense(10)])


TRAINED: dict[str, Callable[[], keras.Model]] = {
    "unet": unet,
    "conv1d": lambda: by_rows(
        *(layers.Conv1D(width, 3, 2, activation="relu") for width in (64, 96, 128)),
        layers.Flatten(),
    ),
    "lstm": lambda: by_rows(layers.LSTM(96, return_sequences=True), layers.LSTM(96)),
}


def trained(name: str, data: pathlib.Path) -> Case:
    """A small model after three epochs on 20,000 CIFAR-10 images."""
    keras.utils.set_random_seed(0)
    rng, model, sets = np.random.default_rng(0), TRAINED[name](), []
    for part, count in (("train", 20000), ("test", 5000)):
        paths = rng.permutation(sorted(data.glob(f"cifar10/{part}/*/*")))[
            :count
        ].tolist()
        x = read(paths, "symmetric")
        y = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
        sets.append(
            (x + 0.3 * rng.standard_normal(x.shape, "float32"), x)
            if name == "unet"
            else (x, y)
        )
    entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", "mse" if name == "unet" else entropy)
    model.fit(*sets[0], 64, 3, verbose=0)
    return Case(model, sets[0][0][:1000], *sets[1])


def score(case: Case, model: keras.Model) -> float:
    """Top-1 accuracy in percent, or for images the PSNR in dB."""
    outputs = model.predict(case.images, 32, verbose=0)
    if case.labels.ndim > 1:
        return 10 * np.log10(4 / np.mean(np.square(outputs - case.labels)))
    return 100 * np.mean(outputs.argmax(axis=1) == case.labels)


def load(name: str, data: pathlib.Path, resnet56: pathlib.Path) -> Case:
    """A ResNet: "resnet56", "resnet18", "resnet50". Or one in the tables above."""
    if name in TRAINED or name in PRETRAINED:
        return (trained if name in TRAINED else pretrained)(name, data)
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
