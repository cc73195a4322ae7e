"""`unitprune compare`."""

if __name__ == "__main__":
    from unitprune.experiments import launch

    launch.run_command("compare")

import functools
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import gin

from unitprune.data.sources import Dataset
from unitprune.experiments.common import provenance
from unitprune.experiments.common.setup import PYTHON_ONLY, Options, Setup
from unitprune.experiments.common.store import Store, claim
from unitprune.experiments.grid import cells, executors
from unitprune.experiments.grid.cells import Axes
from unitprune.experiments.grid.results import Results
from unitprune.experiments.grid.runner import Runner
from unitprune.reports import compare_table
from unitprune.reports.compare_table import Cell, Comparison, Network
from unitprune.training.optimization import Optimization, cosine, with_loss
from unitprune.utils import checks, files, progress

# Each with the allocation of its paper. `bn_scale` needs batch norm in every group.
DEFAULT_SCORERS = (
    ("reconstruction", "measured"),
    ("group_magnitude", "uniform"),
    ("fpgm", "uniform"),
    ("lamp", "global"),
    ("variance", "uniform"),
    ("gate_gradient", "global"),
    ("rand", "uniform"),
)
_USUAL_LR = 1e-2


@gin.configurable(denylist=PYTHON_ONLY)
def compare_methods(
    model_dir: files.PathLike | Sequence[files.PathLike] = gin.REQUIRED,
    scorers: Sequence[Any] = DEFAULT_SCORERS,
    repairs: Sequence[str | bool] = ("none", "mean", "refit"),
    budgets: Sequence[float] = (0.75, 0.5, 0.25),
    seeds: Sequence[int] = (8, 9, 10),
    dataset_name: Dataset | None = None,
    exclude: Sequence[str] = (),
    round_to: int | None = None,
    allocations: Sequence[Any] = ("measured",),
    finetune_epochs: int | Sequence[int] = (0,),
    retrainings: Sequence[str] = ("finetune",),
    lr: Any = None,
    retrain_lr: Any = None,
    momentum: float = 0.9,
    optimizer: Any = None,
    lr_schedule: Any = None,
    loss: Any = None,
    correlations: bool = False,
    executor: Any = None,
    *,
    outdir: files.PathLike,
    data_options: Options = None,
    model_options: Options = None,
) -> pathlib.Path:
    """Measures a grid of networks, methods, budgets and lengths of fine-tuning.

    Each cell's model is pruned on `subset_val`, and measured on `subset_test`.

    Args:
        model_dir: A run folder, one checkpoint in it, or a .keras file. Or a list of
            them, all for one dataset.
        scorers: Scorers, or `(scorer, allocation)` pairs.
        repairs: Of "none", "mean", "refit" and those that you have registered.
        budgets: Shares of the MACs that remain.
        seeds: Each drives the scoring subset, `rand` and any training.
        dataset_name: None means the run folder's own, or else cifar10.
        exclude: Layers that keep their width.
        round_to: As for `prune`.
        allocations: A scorer that is not in a pair gets each of these.
        finetune_epochs: The lengths of training after the cut. 0 is one-shot.
        retrainings: What such training starts from: the repaired weights
            ("finetune"), new ones ("scratch"), or the network's first ("rewind").
        lr: As for `train_model`, like the next four. Without a schedule, the rate
            falls to zero along a cosine.
        momentum: See `lr`.
        optimizer: See `lr`.
        lr_schedule: See `lr`.
        loss: See `lr`.
        retrain_lr: In place of `lr`, for "scratch" and "rewind".
        correlations: Whether to write `correlations.csv`: each scorer's rank
            correlation with the oracle.
        executor: Where cells run: a `concurrent.futures.Executor`, or a function that
            makes one, such as `process_pool` or `dask_executor`. None means here.
        outdir: The folder for the results. Those that it has are not made again.
        data_options: Arguments of `get_datasets`, in place of gin bindings.
        model_options: Arguments of `get_model`, likewise.

    Returns:
        The path of `compare.csv`.
    """
    paths = cells.read_paths(model_dir)
    axes = Axes.read(
        scorers, allocations, repairs, budgets, seeds, finetune_epochs, retrainings
    )
    checks.booleans(correlations=correlations)
    executors.require_executor(executor)
    new_lr = lr if retrain_lr is None else retrain_lr
    rates = {"finetune": lr, "scratch": new_lr, "rewind": new_lr}
    optimizations = {
        name: Optimization(
            optimizer, rates[name], lr_schedule, momentum, loss, _USUAL_LR
        )
        for name in axes.retrainings
    }
    options = data_options, model_options, exclude, round_to
    runner = Runner(paths, axes.scorers, dataset_name, *options)
    with claim(outdir, Comparison) as store:
        results = _open(store, runner, axes, optimizations)
        store.save_config()
        _measure(results, runner, axes, executor)
        if correlations:
            _correlate(results, runner, axes, executor)
        store.save_config()  # Now with the scorers' defaults.
        return store.folder / compare_table.FILE


def _open(
    store: Store[Comparison],
    runner: Runner,
    axes: Axes,
    optimizations: Mapping[str, Optimization],
) -> Results:
    """Makes every check that needs a network, before any cell runs."""
    cells.require_one_dataset(runner.paths)
    networks, found = dict[str, Network](), []
    # The first comes last, so that its cells find it loaded.
    for name, path in reversed(list(runner.paths.items())):
        trial = runner.trial(name, axes.seeds[0])
        for share in axes.budgets:
            trial.budget.limit(share)
        if "rewind" in axes.retrainings:
            runner.initial_path(name)
        networks = {name: cells.describe_network(path, trial.setup), **networks}
        found.append(trial.setup.data_settings("val_size", "eval_size"))
    if changed := [k for k in found[0] if any(x[k] != found[0][k] for x in found)]:
        raise ValueError(
            "The networks of one comparison need the same dataset, but they differ in "
            f"{checks.listing(changed)}. Give each dataset a comparison of its own."
        )
    settings = {"exclude": runner.exclude, "round_to": runner.round_to, **found[0]}
    for name, scorer in axes.scorers.items():
        settings[f"the code of {name}"] = provenance.code(scorer)
    settings.update(_plan_training(runner, trial.setup, axes, optimizations))
    stored = store.record.made_from if store.record else {}
    key = "the code of gate_gradient"
    if key in stored:
        stored[key] = provenance.upgraded_code(stored[key], trial.statistics)
    results = Results(store, networks, settings)
    runner.rename(results.names)
    return results


def _plan_training(
    runner: Runner, setup: Setup, axes: Axes, optimizations: Mapping[str, Optimization]
) -> dict[str, Any]:
    """Gives the runner its optimizers and its loss. Returns their settings."""
    settings = {}
    for epochs in filter(None, axes.lengths):
        steps = epochs * setup.datasets.steps_per_epoch
        for name, optimization in optimizations.items():
            built = optimization.build(steps, functools.partial(cosine, steps))
            runner.optimizers[name, epochs] = type(built), built.get_config()
            runner.loss = optimization.loss_object()
            with_loss(setup.collector.task, runner.loss)
            settings[f"{name} for {epochs} epoch(s)"] = {
                **optimization.settings(steps),
                **provenance.training_settings(runner.loss),
                **setup.batch_settings(),
            }
    return settings


def _measure(results: Results, runner: Runner, axes: Axes, executor: Any) -> None:
    wanted = [
        cell
        for network in runner.paths
        for cell in (Cell.unpruned(network, axes.seeds[0]), *axes.cells(network))
    ]
    missing = results.missing(wanted)
    done = len(wanted) - len(missing)
    with progress.Progress("compare", len(wanted), "cell", initial=done) as bar:
        for cell, (figures, plan) in executors.results(
            runner.measure, missing, executor
        ):
            results.add(cell, figures, plan)
            bar.advance()
    results.save(wanted)


def _correlate(results: Results, runner: Runner, axes: Axes, executor: Any) -> None:
    missing = [
        (network, seed)
        for network in runner.paths
        for seed in axes.seeds
        if not results.has_correlations(network, seed, list(axes.scorers))
    ]
    with progress.Progress("correlations", len(missing), "network") as bar:
        for _, rows in executors.results(runner.correlate, missing, executor):
            results.add_correlations(rows)
            bar.advance()
