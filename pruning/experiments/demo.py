"""`unitprune demo`: the whole workflow on `digits`, with no download."""

import pathlib

from unitprune import files
from unitprune.experiments import eval_layer, prune_all_layers, train
from unitprune.experiments.run import Outcome
from unitprune.pruner import ALL_SCORING_FUNCTIONS
from unitprune.reports import plots, sweep_table, tables

_VAL_SIZE = 500
_SCHEDULE = [("conv_1", 0.5), ("conv_2", 0.75), ("dense_1", 0.5)]


def run_demo(outdir: files.PathLike) -> str:
    """Trains, sweeps, prunes, fine-tunes and shrinks. Returns what to tell the user."""
    folder = pathlib.Path(outdir).expanduser()
    data = {"val_size": _VAL_SIZE, "eval_size": 500}
    full = train.train_model(
        "digits",
        epochs=30,
        log_interval=100,
        lr=0.03,
        lr_drop_iter=450,
        outdir=folder / "train",
        data_options=data,
        model_options={"model_arch_name": "digits_conv"},
    )
    table = eval_layer.prune_layer_and_eval(
        pruning_methods=[
            (m, bp) for m in ALL_SCORING_FUNCTIONS for bp in (True, False)
        ],
        model_dir=folder / "train",
        l_name="all",
        n_exps=12,
        val_size=_VAL_SIZE,
        max_pruning_fraction=0.9,
        outdir=folder / "sweep",
        data_options=data,
    )
    plot = table.with_suffix(".png")
    plots.plot_sweeps(sweep_table.read([table]), plot)
    small = prune_all_layers.prune_and_finetune_model(
        _SCHEDULE,
        folder / "train",
        log_interval=100,
        epochs=20,
        lr=0.01,
        outdir=folder / "pruned",
        data_options=data,
    )
    return (
        f"{tables.before_and_after(_figures(full), _figures(small))}\n\n"
        f"Plot:  {plot}\nModel: {small.model_path}"
    )


def _figures(outcome: Outcome) -> dict[str, float]:
    return {
        "Test accuracy (%)": 100 * outcome.test_accuracy,
        "MACs": outcome.macs,
        "Parameters": outcome.params,
        "File size (bytes)": outcome.model_path.stat().st_size,
    }
