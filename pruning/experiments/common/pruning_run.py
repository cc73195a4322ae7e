"""What the two experiments that prune while they train have in common."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any

import gin

from unitprune.experiments.common import provenance
from unitprune.experiments.common.run import Outcome, Run
from unitprune.experiments.common.setup import Options, Setup
from unitprune.experiments.common.store import Store
from unitprune.methods.repair.registry import repair_name
from unitprune.methods.scoring import registry
from unitprune.methods.scoring.layer_choice import choose_layers
from unitprune.models.run_folder import RunRecord
from unitprune.pruner import UnitPruner
from unitprune.training.checkpoints import Periods
from unitprune.training.hooks import Hook
from unitprune.training.optimization import Optimization
from unitprune.training.summaries import Logger
from unitprune.utils import checks

USUAL_LR = 1e-4

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Finetuning:
    """The settings that both experiments have, checked."""

    n_finetune: int
    optimization: Optimization
    checkpoint_interval: int
    log_interval: int
    keep_checkpoints: int | None
    mixed_precision: bool

    def __post_init__(self) -> None:
        checks.integers(1, n_finetune=self.n_finetune, log_interval=self.log_interval)
        checks.integers(1, checkpoint_interval=self.checkpoint_interval)
        checks.optional_integers(1, keep_checkpoints=self.keep_checkpoints)
        checks.booleans(mixed_precision=self.mixed_precision)

    def periods(self, counter: str, steps: int, count: int) -> Periods:
        """A run of `count` periods, saved as these settings say."""
        return Periods(
            counter, steps, count, self.checkpoint_interval, self.keep_checkpoints
        )

    def run(
        self,
        store: Store[RunRecord],
        command: str,
        setup: Setup,
        layers: list[str],
        pruner_options: Options,
        settings: Mapping[str, Any],
        periods: Periods,
        schedule: Callable[[UnitPruner, Logger], Hook],
    ) -> Outcome:
        """Trains, while the hook that `schedule` makes prunes the `layers`.

        `settings` are those that only this experiment has.
        """
        setup, pruner = _make_pruner(setup, layers, pruner_options)
        scorer = registry.find_scorer(pruner.pruning_method)
        settings = {
            **settings,
            "n_finetune": self.n_finetune,
            **self.optimization.settings(periods.last_step),
            "val_size": setup.datasets.parts["subset_val"].count,
            "pruning_method": registry.scorer_name(scorer),
            "repair": pruner.repair,
            "the scorer's code": provenance.code(scorer),
        }
        optimizer = self.optimization.build(periods.last_step)
        loss, mixed = self.optimization.loss_object(), self.mixed_precision
        run = Run(store, command, setup, settings, optimizer, loss, periods, mixed)
        logger = run.logger(self.log_interval, choose_layers(setup.structure, layers))
        return run.complete([schedule(pruner, logger), logger], narrows=True)


def _make_pruner(
    setup: Setup, layers: list[str], options: Options
) -> tuple[Setup, UnitPruner]:
    """The pruner of these layers, on a model with the biases that it needs."""
    if not setup.trained:
        _log.warning(
            "No weights were loaded, so this prunes a random network. Set `model_dir` "
            "or `get_model.vgg16_weights`."
        )
    wanted = {**gin.get_bindings(UnitPruner), **(options or {})}
    if repair_name(wanted.get("repair") or wanted.get("is_bp", True)) != "none":
        setup = setup.with_biases(choose_layers(setup.structure, layers).values())
    examples, seed = setup.examples["subset_val"], setup.datasets.sampling.seed
    return setup, UnitPruner(setup.model, examples, seed=seed, **(options or {}))
