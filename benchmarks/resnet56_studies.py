"""The oracle and layer sweeps on ResNet-56, beside a compiled loop over a masked model.

python -m benchmarks.resnet56_studies RESNET56.keras TFDS_FOLDER oracle sweep

The loop is what a careful user would write: one `tf.function` of the whole model,
traced once and not timed. For each point it zeroes some rows of the next kernels,
evaluates, and puts them back. Every point costs it the same, so only every
`--stride`th is run, and the time is scaled. Our times are of all points, with tracing.
"""

import argparse
import pathlib
import tempfile
import time
from collections.abc import Sequence
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import unitprune
from benchmarks.oneshot import timed
from unitprune import data
from unitprune.experiments import eval_layer
from unitprune.methods.statistics import ablation
from unitprune.reports import sweep_table, tables

SCORERS = (
    *("gate_gradient", "abs_rs", "abs_mrs", "group_magnitude", "norm", "bn_scale"),
    *("variance", "apoz", "fpgm", "lamp", "reconstruction", "rand"),
)
ORACLE_IMAGES = 256
SWEPT, SWEEP_IMAGES, POINTS, MOST = ("norm", "abs_mrs", "rand"), 128, 10, 0.9

# A group, and the units that go.
Cut = tuple[str, Sequence[int]]


def masked_loop(
    model: keras.Model, sets: list, cuts: Sequence[Cut]
) -> tuple[list, float]:
    """The loss on each set after each cut, and the seconds for one cut."""
    readers = {group.name: group.consumers for group in unitprune.analyze(model).groups}

    @tf.function
    def loss(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        each = keras.losses.sparse_categorical_crossentropy(y, model(x), True)
        return tf.reduce_mean(each)

    loss(*sets[0])
    start, found = time.perf_counter(), []
    for group, units in cuts:
        kernels = [model.get_layer(name).kernel for name in readers[group]]
        saved = [kernel.numpy() for kernel in kernels]
        for kernel, values in zip(kernels, saved, strict=True):
            stays = ~np.isin(np.arange(values.shape[-2]), units)
            kernel.assign(values * stays[:, None])
        found.append([float(loss(*each)) for each in sets])
        for kernel, values in zip(kernels, saved, strict=True):
            kernel.assign(values)
    return found, (time.perf_counter() - start) / len(cuts)


def report(title: str, points: int, ours: float, each: float, gap: float) -> None:
    print(
        f"{title}: {points} points in {ours:.0f} s, the loop {points * each:.0f} s, "
        f"ratio {points * each / ours:.2f}, largest gap in loss {gap:.1g}"
    )


def oracle(path: pathlib.Path, folder: str, stride: int) -> None:
    """Its time, and then each scorer's rank correlation with it."""
    model = keras.saving.load_model(path, compile=False)
    batch = next(iter(data.get_datasets(val_size=ORACLE_IMAGES, data_dir=folder)[2]))
    scores, seconds = timed(unitprune.unit_scores, model, batch, "oracle")
    units = [(name, [i]) for name, values in scores.items() for i in range(len(values))]
    cuts = units[::stride]
    (full, *losses), each = masked_loop(model, [batch], [(units[0][0], []), *cuts])
    ours = [scores[name][unit] for name, (unit,) in cuts]
    gap = np.abs(np.abs(np.ravel(losses) - full) - ours).max()
    report("Oracle", len(units), seconds, each, gap)
    # The same values, so that they are not measured a second time.
    with mock.patch.object(ablation, "loss_changes", lambda _, g, __: scores[g.name]):
        found = unitprune.oracle_correlations(model, batch, SCORERS)
    rows = [[name, *(f"{x:.2f}" for x in pair)] for name, pair in found.items()]
    print(tables.table(["Scorer", "Within layers", "Over all"], rows))


def sweep(path: pathlib.Path, folder: str, stride: int) -> None:
    """All layers with no repair, which the loop cannot make by masks alone."""
    options = {"data_dir": folder, "eval_size": SWEEP_IMAGES}
    with tempfile.TemporaryDirectory() as outdir:
        methods = [(scorer, "none") for scorer in SWEPT]
        arguments = "cifar10", methods, path, "all", POINTS, SWEEP_IMAGES, MOST
        table, seconds = timed(
            eval_layer.prune_layer_and_eval,
            *arguments,
            outdir=outdir,
            data_options=options,
        )
        (points,) = sweep_table.read([table])
    model = keras.saving.load_model(path, compile=False)
    *_, val, test, val2 = data.get_datasets(val_size=SWEEP_IMAGES, **options)
    scores = {scorer: unitprune.unit_scores(model, val, scorer) for scorer in SWEPT}
    tried, cuts = points[::stride], []
    for point in tried:
        order = np.lexsort((-np.arange(point.units), scores[point.method][point.layer]))
        cuts.append((point.layer, order[: point.count]))
    losses, each = masked_loop(model, [next(iter(x)) for x in (val2, test)], cuts)
    gap = np.abs(
        np.subtract(losses, [[p.train_loss, p.test_loss] for p in tried])
    ).max()
    report("Sweep", len(points), seconds, each, gap)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("resnet56", type=pathlib.Path)
    parser.add_argument("tfds")
    parser.add_argument("jobs", nargs="+", choices=("oracle", "sweep"))
    parser.add_argument("--stride", type=int, default=13)
    args = parser.parse_args()
    for job in args.jobs:
        {"oracle": oracle, "sweep": sweep}[job](args.resnet56, args.tfds, args.stride)


if __name__ == "__main__":
    main()
