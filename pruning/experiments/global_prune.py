"""`unitprune global_prune`, after Molchanov et al. 2017."""

if __name__ == "__main__":
    from unitprune.experiments import launch

    launch.run_command("global_prune")

from collections.abc import Mapping
from typing import Any

import gin

from unitprune.data.sources import Dataset
from unitprune.experiments.common import pruning_run
from unitprune.experiments.common.run import Outcome
from unitprune.experiments.common.setup import PYTHON_ONLY, Options, prepare
from unitprune.experiments.common.store import claim
from unitprune.graph.groups import costs
from unitprune.graph.groups.structure import Structure
from unitprune.methods import masks
from unitprune.methods.scoring.layer_choice import choose_layers, layers_of_kind
from unitprune.models.run_folder import RunRecord
from unitprune.pruner import UnitPruner
from unitprune.training import distribution
from unitprune.training.hooks import Hook, Logs
from unitprune.training.optimization import Optimization
from unitprune.utils import checks, files


class _OneUnitAtATime(Hook):
    """Prunes one unit of the layers in `baselines` before every `interval` steps."""

    def __init__(
        self, pruner: UnitPruner, baselines: Mapping[str, float], interval: int
    ) -> None:
        super().__init__()
        self._pruner, self._baselines, self._interval = pruner, baselines, interval

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self.step(batch) % self._interval == 0:
            self.catch_up(changes=True)
            self._pruner.prune_one_unit(list(self._baselines), self._baselines)


def mflops_per_unit(structure: Structure) -> dict[str, float]:
    """For each prunable convolution, the MFLOPs that making one unit takes.

    Coupled layers lose a unit together, so each has the cost of them all.
    """
    layers = choose_layers(structure, layers_of_kind(structure, "conv") or "firstconv")
    return {
        name: 2 * costs.producer_macs(structure, group) / group.width / 1e6
        for name, group in layers.items()
    }


def _require_units(structure: Structure, layers: list[str], target: int) -> None:
    keep = masks.current(structure)
    groups = set(map(structure.maskable_group, layers))
    removable = sum(int(keep[group.ids].sum()) - 1 for group in groups)
    if target > removable:
        raise ValueError(
            f"`n_units_target` is {target}, but the model's prunable convolutions can "
            f"lose only {removable} units, since each keeps one. Lower it."
        )


@gin.configurable(denylist=[*PYTHON_ONLY, "pruner_options"])
def prune_and_finetune_model(
    dataset_name: Dataset | None = None,
    flop_regularizer: float = 0,
    n_units_target: int = 4000,
    checkpoint_interval: int = 5,
    log_interval: int = 5,
    n_finetune: int = 100,
    lr: Any = None,
    momentum: float = 0.9,
    seed: int = 8,
    model_dir: files.PathLike | None = None,
    keep_checkpoints: int | None = 3,
    strategy: distribution.Choice = None,
    mixed_precision: bool = False,
    optimizer: Any = None,
    lr_schedule: Any = None,
    loss: Any = None,
    *,
    outdir: files.PathLike,
    data_options: Options = None,
    model_options: Options = None,
    pruner_options: Options = None,
) -> Outcome:
    """Prunes the weakest unit of all convolutions and fine-tunes, again and again.

    Arguments that are not listed here are those of `train_model`.

    Args:
        dataset_name: None means the run folder's own, or else imagenet_vgg.
        flop_regularizer: This times a unit's MFLOPs is subtracted from its
            normalised score, so that costly layers lose units sooner.
        n_units_target: The number of units to prune.
        checkpoint_interval: In pruned units. The last one is saved too.
        n_finetune: The steps after each unit.
        lr: It is constant, unless there is a schedule. None means the optimizer's own,
            which for the default one is 0.0001.
        model_dir: A run folder, one checkpoint in it, or a .keras file. None means
            the model of `get_model`.
        pruner_options: Arguments of `UnitPruner`, in place of gin bindings.
    """
    workers = distribution.workers_of(strategy)  # Before an optimizer makes a tensor.
    tuning = pruning_run.Finetuning(
        n_finetune,
        Optimization(optimizer, lr, lr_schedule, momentum, loss, pruning_run.USUAL_LR),
        checkpoint_interval,
        log_interval,
        keep_checkpoints,
        mixed_precision,
    )
    checks.integers(1, n_units_target=n_units_target)
    checks.non_negative(flop_regularizer=flop_regularizer)
    with claim(outdir, RunRecord, workers) as store:
        setup = prepare(
            dataset_name,
            model_dir,
            seed,
            data_options,
            model_options,
            "imagenet_vgg",
            strategy=strategy,
        )
        mflops = mflops_per_unit(setup.structure)
        layers = list(mflops)
        _require_units(setup.structure, layers, n_units_target)
        baselines = {name: flop_regularizer * cost for name, cost in mflops.items()}
        return tuning.run(
            store,
            "global_prune",
            setup,
            layers,
            pruner_options,
            {"flop_regularizer": flop_regularizer},
            tuning.periods("c_pruning_step", n_finetune, n_units_target),
            lambda pruner, _: _OneUnitAtATime(pruner, baselines, n_finetune),
        )
