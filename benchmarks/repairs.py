"""The three repairs on one plan, for models beyond plain convolutions.

The data folder is that of `oneshot_models`. The pretrained models need keras-hub.
"""

import argparse
import pathlib
import time
from collections.abc import Callable

import keras
import numpy as np
from keras import layers

import unitprune
from benchmarks.oneshot_models import Case, read
from unitprune.graph.groups import discovery
from unitprune.graph.surgery import planning
from unitprune.methods.repair import apply, biases
from unitprune.methods.repair import registry as repairs
from unitprune.methods.statistics.activations import Collector
from unitprune.methods.statistics.cache import Statistics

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


def with_means(case: Case, plan: unitprune.Plan) -> keras.Model:
    """What `repair="mean"` gives for this plan, without analysing the model again."""
    original, examples = discovery.open_model(case.model, case.calibration)
    cut = original.cut_groups(planning.keep_of(original, plan))
    structure, _ = biases.with_biases(original, cut, examples)
    keep = planning.keep_of(structure, plan)
    statistics = Statistics(
        Collector(structure, examples), structure.cut_groups(keep), 0
    )
    apply.mask_and_repair(structure, keep, repairs.compute("mean", statistics, keep))
    return unitprune.remove_masked(structure.model, examples)


def score(case: Case, model: keras.Model) -> str:
    """Top-1 accuracy in percent, or for images the PSNR in dB."""
    outputs = model.predict(case.images, 16, verbose=0)
    if case.labels.ndim > 1:
        return f"{10 * np.log10(4 / np.mean(np.square(outputs - case.labels))):.1f} dB"
    return f"{100 * np.mean(outputs.argmax(axis=1) == case.labels):.1f}"


def main() -> None:
    """Prints a row for each model: full, none, mean and refit."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("names", nargs="*", default=[*TRAINED, *PRETRAINED])
    args = parser.parse_args()
    for name in args.names:
        case = (trained if name in TRAINED else pretrained)(name, args.data)
        share, start = 0.5 if name in TRAINED else 0.75, time.perf_counter()
        result = unitprune.prune(
            case.model, case.calibration, keep_macs=share, verbose=False
        )
        seconds = time.perf_counter() - start
        plain = unitprune.apply_plan(case.model, result.plan, case.calibration)
        models = case.model, plain, with_means(case, result.plan), result.model
        scores = " | ".join(score(case, model) for model in models)
        print(f"| {name} | {share} | {scores} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
