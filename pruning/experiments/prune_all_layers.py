"""`unitprune prune_all_layers`."""

if __name__ == "__main__":
    from unitprune.experiments import launch

    launch.run_command("prune_all_layers")

from collections.abc import Mapping, Sequence
from typing import Any

import gin
import keras

from unitprune.backend import optimizer_slots
from unitprune.data.sources import Dataset
from unitprune.experiments.common import pruning_run
from unitprune.experiments.common.run import Outcome
from unitprune.experiments.common.setup import PYTHON_ONLY, Options, prepare
from unitprune.experiments.common.store import claim
from unitprune.methods.scoring.layer_choice import Layers, choose_layers
from unitprune.models.run_folder import RunRecord
from unitprune.pruner import UnitPruner
from unitprune.training import distribution
from unitprune.training.hooks import Hook, Logs
from unitprune.training.optimization import Optimization
from unitprune.training.summaries import Logger
from unitprune.utils import checks, files


class _Schedule(Hook):
    """Applies entry i before the update of step `i * interval`."""

    def __init__(
        self,
        pruner: UnitPruner,
        entries: Sequence[tuple[list[str], float]],
        interval: int,
        logger: Logger,
    ) -> None:
        super().__init__()
        self._pruner, self._entries = pruner, entries
        self._interval, self._logger = interval, logger
        self._next = 0

    def get_state(self) -> dict[str, Any]:
        return {"current_layer_index": self._next}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._next = int(state["current_layer_index"])

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        step = self.step(batch)
        if self._next == len(self._entries) or step < self._next * self._interval:
            return
        self.catch_up(changes=True)
        layers, fraction = self._entries[self._next]
        for layer in layers:
            self._pruner.prune_layer(layer, fraction)
        self._next += 1
        self._logger.report(step)
        # In place: a new optimizer would lose the step count.
        slots = optimizer_slots.Slots(self.model.optimizer)
        for weight in self.model.trainable_weights:
            for kind, slot in slots.of(weight).items():
                if "momentum" in kind:
                    slot.assign(keras.ops.zeros_like(slot))


@gin.configurable(denylist=[*PYTHON_ONLY, "pruner_options"])
def prune_and_finetune_model(
    pruning_schedule: Sequence[tuple[Layers, float]] = gin.REQUIRED,
    model_dir: files.PathLike = gin.REQUIRED,
    dataset_name: Dataset | None = None,
    checkpoint_interval: int = 5,
    log_interval: int = 5,
    n_finetune: int = 100,
    epochs: int = 20,
    lr: Any = None,
    momentum: float = 0.9,
    seed: int = 8,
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
    """Prunes layer after layer while it fine-tunes, or resumes the run in `outdir`.

    Arguments that are not listed here are those of `train_model`.

    Args:
        pruning_schedule: `(layer, fraction)` pairs. A layer may also be a list or
            a token such as `all`, and a fraction is the layer's total.
        model_dir: A run folder, one checkpoint in it, or a .keras file.
        dataset_name: None means the run folder's own, or else cifar10.
        checkpoint_interval: In epochs. The last one is saved too.
        n_finetune: The steps between the schedule's entries.
        epochs: The length of the run.
        lr: It is constant, unless there is a schedule. None means the optimizer's own,
            which for the default one is 0.0001.
        momentum: Of the default optimizer. Any optimizer's starts again from zero after
            each entry.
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
    checks.integers(1, epochs=epochs)
    checks.paths(model_dir=model_dir)
    pairs = checks.pairs("pruning_schedule", pruning_schedule, "[('conv_1', 0.5)]")
    for layer, fraction in pairs:
        checks.fractions(**{f"pruning_schedule fraction of {layer}": fraction})
    with claim(outdir, RunRecord, workers) as store:
        setup = prepare(
            dataset_name,
            model_dir,
            seed,
            data_options,
            model_options,
            strategy=strategy,
        )
        entries = [(list(choose_layers(setup.structure, x)), f) for x, f in pairs]
        periods = tuning.periods(
            "current_epoch", setup.datasets.steps_per_epoch, epochs
        )
        if (last := (len(entries) - 1) * n_finetune) >= periods.last_step:
            raise ValueError(
                f"The schedule does not fit in the run: its last entry is due at step "
                f"{last}, but {epochs} epoch(s) have {periods.last_step} steps. Raise "
                "`epochs` or lower `n_finetune`."
            )
        return tuning.run(
            store,
            "prune_all_layers",
            setup,
            [layer for names, _ in entries for layer in names],
            pruner_options,
            {"pruning_schedule": pairs},
            periods,
            lambda pruner, logger: _Schedule(pruner, entries, n_finetune, logger),
        )
