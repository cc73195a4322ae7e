"""A fine-tuned cell of `compare`, beside a plain `fit` of the same model and steps.

python -m benchmarks.cell_cost RUN_FOLDER

The cell's time has its cut, tracing, training, batch-norm statistics and evaluation.
It is that of a grid with this one cell, less that of the same grid when finished.
"""

import argparse
import pathlib
import tempfile

import keras

import unitprune
from benchmarks.oneshot import timed
from unitprune import data
from unitprune.experiments import compare
from unitprune.models import model_load, run_folder
from unitprune.reports import records
from unitprune.reports.compare_table import Row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=pathlib.Path)
    parser.add_argument("--batch_size", type=int, default=128)
    args = parser.parse_args()
    info = run_folder.RunRecord.load(args.run).dataset
    options = {"batch_size": args.batch_size}
    with tempfile.TemporaryDirectory() as outdir:

        def grid(epochs: int) -> pathlib.Path:
            axes = [("abs_mrs", "uniform")], ["mean"], [0.5], [8]
            return compare.compare_methods(
                args.run,
                *axes,
                finetune_epochs=epochs,
                outdir=outdir,
                data_options=options,
            )

        grid(0)
        table, with_cell = timed(grid, 1)
        _, finished = timed(grid, 1)
        plan = table.parent / records.read(Row, table)[-1].plan
        model = unitprune.apply_plan(model_load.get_model(load_path=args.run), plan)
    batches = data.get_datasets(
        info.name, data_dir=info.data_dir, augmentation=info.augmentation, **options
    )[0]
    entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.01, 0.9), entropy)
    _, fit = timed(model.fit, batches, verbose=0)
    cell = with_cell - finished
    print(f"Cell {cell:.1f} s, fit {fit:.1f} s, ratio {cell / fit:.2f}")


if __name__ == "__main__":
    main()
