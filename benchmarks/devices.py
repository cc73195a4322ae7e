"""Budgets in bytes on MLPerf Tiny's models, checked in TensorFlow Lite Micro.

python -m benchmarks.devices DATA_FOLDER MODELS_FOLDER accuracy budgets

`accuracy` fits ResNet-8 to 60,000 bytes of flash and 42,000 of RAM. `budgets` tries
pairs of budgets on five models. See `oneshot_models` for the data.
"""

import argparse
import pathlib
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import keras
import numpy as np
from tflite_micro.python.tflite_micro import runtime

import unitprune
from benchmarks.oneshot import timed
from benchmarks.oneshot_models import read
from unitprune import exporting
from unitprune.backend import litert
from unitprune.conversion import footprint
from unitprune.models import model_load

# Shares of the full model's flash and RAM.
PAIRS = ((0.6, 0.75), (0.4, 1), (1, 0.65), (0.75, 0.9))
FOR_DEVICE = {"int8": True, "integer_io": True, "batch_size": 1}


def cifar(data: pathlib.Path, part: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    paths = sorted(data.glob(f"cifar10/{part}/*/*"))
    chosen = np.random.default_rng(0).permutation(paths)[:count].tolist()
    names = [path.parent.name for path in chosen]
    return read(chosen, "raw"), np.unique(names, return_inverse=True)[1]


def accuracy_on_device(
    content: bytes, arena: int, x: np.ndarray, y: np.ndarray
) -> float:
    """Top-1 in percent, in an arena of this size."""
    interpreter, right = runtime.Interpreter.from_bytes(content, arena_size=arena), 0
    scaling = interpreter.get_input_details(0)["quantization_parameters"]
    details = {
        "dtype": np.int8,
        "quantization": (scaling["scales"][0], scaling["zero_points"][0]),
    }
    for image, label in zip(x, y, strict=True):
        interpreter.set_input(litert.quantized(image[None], details), 0)
        interpreter.invoke()
        right += interpreter.get_output(0).argmax() == label
    return 100 * right / len(x)


def accuracy(data: pathlib.Path, models: pathlib.Path, tuning_images: int) -> None:
    model = model_load.get_model(load_path=models / "tiny_resnet8.h5")
    train, test = cifar(data, "train", tuning_images), cifar(data, "test", 2000)
    sample = train[0][:1000]

    def report(title: str, each: keras.Model, arena: int, seconds: float) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, "model.tflite")
            done = exporting.export(each, path, data=sample, memory=True, **FOR_DEVICE)
            int8 = accuracy_on_device(path.read_bytes(), arena, *test)
        top1 = 100 * np.mean(each.predict(test[0], verbose=0).argmax(1) == test[1])
        print(f"{title}: float {top1:.1f}, int8 {int8:.1f}, {seconds:.0f} s.")
        print(done.footprint, flush=True)

    report("Full", model, 60_000, 0)
    budgets = {"max_flash": 60_000, "max_ram": 42_000}
    result, seconds = timed(unitprune.prune, model, sample, verbose=False, **budgets)
    report("Pruned", result.model, budgets["max_ram"], seconds)
    print(result.report.sizes())
    tuned, seconds = timed(unitprune.finetune, result, train)
    report("Fine-tuned", tuned.model, budgets["max_ram"], seconds)


def cases(
    data: pathlib.Path, models: pathlib.Path
) -> Iterator[tuple[str, keras.Model, np.ndarray]]:
    """Sizes need no real data, so the keyword spotter gets noise."""
    images, rng = cifar(data, "train", 300)[0], np.random.default_rng(0)
    sounds = np.load(models / "tiny_str_ww_calibration.npz")["specs"]
    for name, x in {
        "tiny_resnet8.h5": images,
        "tiny_vww_96.h5": keras.ops.image.resize(images / 255, (96, 96)).numpy(),
        "tiny_str_ww.h5": np.float32(sounds).reshape(-1, 30, 1, 40),
        "tiny_kws_ref_model": rng.normal(0, 10, (300, 49, 10, 1)).astype("f"),
    }.items():
        yield name, model_load.get_model(load_path=models / name), x
    yield "small_conv", model_load.get_model("small_conv"), images / 127.5 - 1


def budgets(data: pathlib.Path, models: pathlib.Path) -> None:
    options = {"verbose": False, "check_scaling": False}
    for name, model, x in cases(data, models):
        full = exporting.memory_needs(model)
        _, plain = timed(unitprune.prune, model, x, keep_params=0.5, **options)
        print(f"{name}: {full} `keep_params` takes {plain:.1f} s.", flush=True)
        for shares in PAIRS:
            flash, ram = (int(a * b) for a, b in zip(shares, full[:2], strict=True))
            limits = {"max_flash": flash, "max_ram": ram}
            spy = mock.patch.object(
                footprint, "of_model", Stopwatch(footprint.of_model)
            )
            try:
                with spy as watch:
                    result, seconds = timed(
                        unitprune.prune, model, x, **limits, **options
                    )
            except ValueError as error:
                print(f"  {limits}: {error}", flush=True)
                continue
            found = result.report.after  # Measured on the converted model.
            print(
                f"  {limits}: used {found.flash / flash:.3f}, {found.ram / ram:.3f}; "
                f"{seconds - watch.seconds:.1f} s, and {watch.seconds:.1f} s for "
                f"{watch.calls} conversions",
                flush=True,
            )


class Stopwatch:
    """A function that counts its calls and their seconds."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self.calls, self.seconds = function, 0, 0.0

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        result, seconds = timed(self._function, *arguments, **named)
        self.calls += 1
        self.seconds += seconds
        return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("models", type=pathlib.Path)
    parser.add_argument("jobs", nargs="+", choices=("accuracy", "budgets"))
    parser.add_argument("--tuning_images", type=int, default=20_000)
    args = parser.parse_args()
    if "accuracy" in args.jobs:
        accuracy(args.data, args.models, args.tuning_images)
    if "budgets" in args.jobs:
        budgets(args.data, args.models)


if __name__ == "__main__":
    main()
