"""`unitprune eval_layer` against a plain loop, on a trained `small_conv`.

python -m benchmarks.sweep_speed RUN_FOLDER

Our time is the median of three whole commands.
"""

import argparse
import itertools
import json
import pathlib
import tempfile
import time

import numpy as np

from benchmarks import processes
from unitprune.reports import sweep_table, tables

LAYERS = ["conv_1", "conv_2", "conv_3", "dense_1", "dense_2"]
METHODS = list(itertools.product(["rand", "abs_rs", "norm", "abs_mrs"], [True, False]))
POINTS, MOST = 20, 0.95


def plain_loop(run: pathlib.Path) -> None:
    """Clones, zeroes and evaluates for each point. Only that loop is timed."""
    import keras

    from unitprune import data, pruner
    from unitprune.models import run_folder

    model = keras.saving.load_model(run / "model.keras")
    folder = run_folder.RunRecord.load(run).dataset.data_dir
    *_, val, test, val2 = data.get_datasets(data_dir=folder)
    sets = [next(iter(val2)), next(iter(test))]
    scores, means, _ = pruner.get_pruning_measurements(model, val, LAYERS)
    start, rows = time.perf_counter(), []
    for name, following in itertools.pairwise([*LAYERS, "output_1"]):
        width = len(means[name])
        counts = np.linspace(0, width * MOST, POINTS) + 1e-9
        for (method, is_bp), count in itertools.product(METHODS, counts.astype(int)):
            gone = np.lexsort((-np.arange(width), scores[method][name]))[:count]
            copy = keras.models.clone_model(model)
            copy.set_weights(model.get_weights())
            kernel, bias = copy.get_layer(following).get_weights()
            by_unit = kernel.reshape(-1, width, len(bias))
            if is_bp:
                bias += means[name][gone] @ by_unit[:, gone].sum(axis=0)
            by_unit[:, gone] = 0
            copy.get_layer(following).set_weights([kernel, bias])
            for x, y in sets:
                logits = copy(x).numpy()
                loss = keras.losses.sparse_categorical_crossentropy(y, logits, True)
                rows += [float(np.mean(loss)), float(np.mean(logits.argmax(-1) == y))]
    print(json.dumps({"seconds": time.perf_counter() - start, "figures": rows}))


def ours(
    run: pathlib.Path, onednn: str | None, **data: int
) -> tuple[processes.Usage, np.ndarray]:
    """Runs the command, and returns its figures in the plain loop's order."""
    bindings = {
        "prune_layer_and_eval.model_dir": str(run),
        "prune_layer_and_eval.pruning_methods": METHODS,
        **{f"get_datasets.{key}": value for key, value in data.items()},
    }
    with tempfile.TemporaryDirectory() as outdir:
        command = processes.unitprune(
            "eval_layer", outdir, "eval_layer_small_conv", bindings
        )
        usage = processes.measure(command, onednn)
        (points,) = sweep_table.read([outdir])
    return usage, np.array(
        [[getattr(p, f) for f in sweep_table.FIGURES] for p in points]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=pathlib.Path)
    parser.add_argument("--plain", action="store_true", help="Run only the plain loop.")
    parser.add_argument(
        "--onednn",
        nargs="+",
        choices=("default", "on", "off"),
        default=["default", "on"],
        help="Each side's own default, or one setting for both.",
    )
    args = parser.parse_args()
    if args.plain:
        return plain_loop(args.run)
    rows = []
    for label in args.onednn:
        onednn = {"default": None, "on": "1", "off": "0"}[label]
        child = processes.measure(["-m", __spec__.name, args.run, "--plain"], onednn)
        plain = json.loads(child.output)
        runs = [ours(args.run, onednn) for _ in range(3)]
        usage, figures = sorted(runs, key=lambda run: run[0].seconds)[1]
        gaps = np.abs(figures - np.reshape(plain["figures"], (-1, 4)))
        times = plain["seconds"], usage.seconds, plain["seconds"] / usage.seconds
        gap = (f"{gaps[:, first::2].max():.1g}" for first in (0, 1))
        rows.append([label, *(f"{x:.1f}" for x in times), *gap, f"{usage.peak_gb:.1f}"])
    headers = [
        "oneDNN",
        "Plain (s)",
        "Ours (s)",
        "Ratio",
        "Loss gap",
        "Accuracy gap",
        "GB",
    ]
    print(tables.table(headers, rows))
    usage, _ = ours(args.run, None, eval_size=10000)
    print(f"Ten times the images: {usage.seconds:.1f} s, {usage.peak_gb:.1f} GB")


if __name__ == "__main__":
    main()
