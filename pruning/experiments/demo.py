"""`unitprune demo`: the whole workflow on `digits`, with no download."""

if __name__ == "__main__":
    from unitprune.experiments import launch

    launch.run_command("demo")

import pathlib

from unitprune import backend
from unitprune.data import get_datasets
from unitprune.experiments import eval_layer, prune_all_layers, train
from unitprune.models import model_files, model_load
from unitprune.oneshot.call import prune
from unitprune.pruner import ALL_SCORING_FUNCTIONS
from unitprune.reports import plots, sweep_table
from unitprune.utils import files

_VAL_SIZE, _KEEP_MACS = 500, 0.15
_SCHEDULE = [("conv_1", 0.5), ("conv_2", 0.75), ("dense_1", 0.5)]


@backend.library_call()
def run_demo(outdir: files.PathLike) -> str:
    """Trains, sweeps, and prunes in both ways. Returns what to tell the user."""
    folder = pathlib.Path(outdir).expanduser()
    path, page = folder / "model.keras", folder / "report.html"
    is_earlier_demo = (folder / "finetuned").is_dir()
    if not is_earlier_demo and (path.exists() or page.exists()):
        raise FileExistsError(
            f"{folder} has a {path.name} or a {page.name} that the demo would replace. "
            "Choose another --outdir."
        )
    data = {"val_size": _VAL_SIZE, "eval_size": 500}
    train.train_model(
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
    tuned = prune_all_layers.prune_and_finetune_model(
        _SCHEDULE,
        folder / "train",
        log_interval=100,
        epochs=20,
        lr=0.01,
        outdir=folder / "finetuned",
        data_options=data,
    )
    _, test, examples, *_ = get_datasets("digits", val_size=1000)
    model = model_load.get_model(load_path=folder / "train")
    result = prune(model, examples, keep_macs=_KEEP_MACS, validation_data=test)
    model_files.save_model(result.model, path)
    result.report.save(page)
    return (
        f"prune(model, images, keep_macs={_KEEP_MACS}), with no fine-tuning:\n\n"
        f"{result.report}\n\nPruned on a schedule, and fine-tuned:\n{tuned}\n\n"
        f"Plot:   {plot}\nReport: {page}\nModel:  {path}"
    )
