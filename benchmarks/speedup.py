"""`prune(speedup=...)` beside `keep_macs` models, all re-timed in a fresh process."""

import argparse
import pathlib
import tempfile
import time

import keras
import numpy as np
import tensorflow as tf

import unitprune
from benchmarks import oneshot_models, processes
from unitprune.methods.evaluation import timing

BATCH = 32


def retime(paths: list[str]) -> None:
    """Prints how many times as fast each model is as the first, in compiled Keras."""
    models = [keras.saving.load_model(path, compile=False) for path in paths]
    shape = [size or 224 for size in models[0].input_shape[1:]]
    x = tf.random.normal((BATCH, *shape))
    runners = [lambda run=tf.function(model): run(x).numpy() for model in models]  # noqa: B008
    times = timing.take_turns(runners, 20, 5)[1:]
    print(*np.median(times[:, :1] / times[:, 1:], axis=0))


def main() -> None:
    """Prints a row for each budget."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "paths", nargs="+", help="DATA_FOLDER and resnet56_cifar10.keras"
    )
    parser.add_argument("--model", default="resnet56")
    parser.add_argument("--speedup", type=float, default=1.5)
    parser.add_argument(
        "--keep_macs", type=float, nargs="*", default=[0.9, 0.5, 0.3, 0.2]
    )
    parser.add_argument("--retime", action="store_true", help="Only time these files.")
    args = parser.parse_args()
    if args.retime:
        return retime(args.paths)
    case = oneshot_models.load(args.model, *map(pathlib.Path, args.paths))
    start = time.perf_counter()
    results = [unitprune.prune(case.model, case.calibration, speedup=args.speedup)]
    print(f"`speedup` took {time.perf_counter() - start:.0f} s.\n{results[0].report}")
    if args.keep_macs:
        results += unitprune.prune(
            case.model, case.calibration, keep_macs=args.keep_macs
        )
    models = [
        unitprune.remove_units(case.model, {}, case.images),
        *(x.model for x in results),
    ]
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{index}.keras" for index in range(len(models))]
        for model, path in zip(models, paths, strict=True):
            model.save(path)
        speedups = processes.measure(
            ["-m", __spec__.name, "--retime", *paths]
        ).output.split()
    names = [f"speedup={args.speedup}", *(f"keep_macs={x}" for x in args.keep_macs)]
    for name, result, speedup in zip(names, results, speedups, strict=True):
        right = (
            result.model.predict(case.images, verbose=0).argmax(axis=1) == case.labels
        )
        macs = result.report.after.macs / result.report.before.macs
        print(
            f"| {args.model} | {name} | {macs:.2f} | {float(speedup):.2f} | "
            f"{100 * right.mean():.1f} |"
        )


if __name__ == "__main__":
    main()
