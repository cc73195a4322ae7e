"""A training run in a folder, from its start or checkpoint to its `model.keras`."""

import dataclasses
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from unitprune import backend
from unitprune.backend import optimizer_slots
from unitprune.experiments.common import outdir, provenance, reporting
from unitprune.experiments.common.setup import Setup
from unitprune.graph.groups.structure import Group
from unitprune.graph.surgery import planning, shrink
from unitprune.graph.surgery.edits import Edits
from unitprune.graph.surgery.plan import Plan
from unitprune.methods import masks
from unitprune.methods.evaluation import assessment
from unitprune.methods.evaluation.evaluator import Evaluator
from unitprune.models import model_files, remote, run_folder
from unitprune.training import batch_norm, recovery
from unitprune.training.checkpoints import Checkpointer, Periods
from unitprune.training.hooks import Hook
from unitprune.training.loop import Loop, supervised
from unitprune.training.narrowing import Narrowing
from unitprune.training.summaries import Logger, Summaries
from unitprune.utils import files

_RESULTS = "results.json"
_RESULTS_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a run ended. `results.json` holds the same figures.

    Attributes:
        model_path: Its `model.keras`. For a remote folder, that is a string.
        steps: The number of updates.
        test_loss: On the whole test split.
        test_accuracy: Likewise.
        macs: Of the saved model, for one example.
        params: Of the saved model.
        full_macs: Of that model with nothing pruned.
        full_params: Likewise.
    """

    model_path: Any
    steps: int
    test_loss: float
    test_accuracy: float
    macs: int
    params: int
    full_macs: int
    full_params: int

    def save(self, model: keras.Model, plan: Plan) -> "Outcome":
        """Writes the model, and beside it the plan, these figures and the config."""
        folder = self.model_path.parent
        figures = {k: x for k, x in vars(self).items() if k != "model_path"}
        model_files.save_model(model, self.model_path)
        files.write(folder / run_folder.PLAN, plan.to_json())
        files.write(folder / _RESULTS, files.to_json(figures, _RESULTS_VERSION))
        outdir.write_config(folder)
        return dataclasses.replace(self, model_path=remote.address(self.model_path))

    def __str__(self) -> str:
        return (
            f"After {self.steps:,} training steps: test accuracy "
            f"{self.test_accuracy:.2%}, test loss {self.test_loss:.4f}.\n{self.macs:,} "
            f"MACs ({self.macs / max(self.full_macs, 1):.1%}) and {self.params:,} "
            f"parameters ({self.params / self.full_params:.1%}).\nModel: "
            f"{self.model_path}"
        )


class Run:
    """Opens a run in a claimed folder. Nothing is written if it does not fit there.

    Args:
        folder: The folder.
        command: The experiment's name.
        setup: The model, uncompiled, and its data.
        settings: The experiment's own settings that the weights depend on.
        optimizer: A new optimizer.
        periods: The run's length, and when it saves.
        mixed_precision: As for `Loop`.
    """

    def __init__(
        self,
        folder: pathlib.Path,
        command: str,
        setup: Setup,
        settings: Mapping[str, Any],
        optimizer: keras.Optimizer,
        periods: Periods,
        mixed_precision: bool,
    ) -> None:
        self._folder, self._command = folder, command
        self._setup, self._periods = setup, periods
        self._mixed_precision = mixed_precision
        model = setup.model
        if not model.trainable_weights:
            raise ValueError(
                f"Model {model.name!r} has no trainable weights. Set its `trainable` "
                "to True, and save it again."
            )
        settings = {
            **settings,
            "mixed_precision": mixed_precision,
            **setup.settings("seed", "batch_size", "shuffle_size"),
        }
        record = run_folder.RunRecord(
            command, model.name, setup.datasets.info, provenance.plain(settings)
        )
        self._checkpoint = outdir.begin_or_resume(folder, record, model)
        if self._checkpoint is not None:
            done = recovery.saved_periods(folder)[-1]
            if done > periods.count:
                raise ValueError(
                    f"The run in {folder} has made {done * periods.steps} steps, so it "
                    f"cannot end at {periods.last_step}. Lengthen it, or use another "
                    "--outdir."
                )
        with backend.scope(model):
            model.compile(optimizer_slots.like(optimizer), jit_compile=False)
            model.optimizer.build(model.trainable_weights)
        self._evaluator = Evaluator(setup.structure.network, setup.collector.task)
        self.summaries = Summaries(folder / "tb")

    def logger(
        self,
        interval: int,
        layers: Mapping[str, Group] | None = None,
        probe: Callable[[], Mapping[str, float]] | None = None,
    ) -> Logger:
        """The hook that evaluates at log steps.

        Args:
            interval: The steps between log steps.
            layers: Those whose sparsity is written. Without any, the run is a
                plain training run, which logs its loss at every step.
            probe: Gives further scalars.
        """

        def report(step: int) -> None:
            figures = reporting.evaluation(self._setup, self._evaluator)
            for name, live in reporting.live_units(self._setup, layers or {}).items():
                figures[f"{name}_sparsity"] = float(np.mean(~live))
                self.summaries.image(
                    step, f"{name}_mask_bias", live.reshape(1, 1, -1, 1)
                )
            self.summaries.scalars(step, {**figures, **(probe() if probe else {})})

        return Logger(self.summaries, interval, report, every_step=layers is None)

    def complete(self, hooks: Sequence[Hook], narrows: bool = False) -> Outcome:
        """Trains for the steps that are left, then evaluates and saves the model.

        With `narrows`, a narrow copy trains in its place wherever that pays.
        """
        setup, last_step = self._setup, self._periods.last_step
        batch_size = setup.datasets.sampling.batch_size
        narrowing = Narrowing(
            setup.structure, batch_size, lambda model: loop.use(model)
        )
        hooks = [*hooks, *[narrowing] * narrows]
        statistics = batch_norm.Statistics(
            setup.structure.network,
            lambda: setup.datasets.training_batches(0),
            setup.datasets.steps_per_epoch,
        )
        checkpointer = Checkpointer(
            self._folder,
            self._periods,
            setup.plan,
            hooks,
            statistics,
            self.summaries.flush,
            not setup.workers.index,
        )
        for hook in (*hooks, checkpointer):
            hook.catch_up = narrowing.bring_back  # type: ignore[method-assign]
        loop: Loop = Loop(
            setup.model,
            supervised(setup.collector.task),
            [*hooks, checkpointer],
            self._mixed_precision,
        )
        if self._checkpoint is not None:
            plan = checkpointer.restore(self._checkpoint)
            masks.apply(setup.structure, planning.keep_of(setup.structure, plan))
        outdir.write_config(self._folder)
        self.summaries.text("architecture", setup.describe())
        first_step = int(setup.model.optimizer.iterations.numpy())
        loop.run(
            setup.datasets.training_batches(first_step, setup.workers),
            last_step,
            self._command,
        )
        statistics.fit()
        return self._finish()

    def _finish(self) -> Outcome:
        setup, folder = self._setup, self._folder
        structure, steps = setup.structure, self._periods.last_step
        loss, accuracy, _ = self._evaluator(setup.examples["dataset_test"])
        self.summaries.scalars(steps, {"test_loss_all": loss, "test_acc_all": accuracy})
        self.summaries.close()
        keep = masks.current(structure)
        narrow = shrink.shrink(
            structure, Edits(keep), setup.examples["subset_val"]
        ).structure
        outcome = Outcome(
            folder / run_folder.MODEL,
            steps,
            loss,
            accuracy,
            *assessment.sizes(narrow),
            *assessment.sizes(structure),
        )
        return outcome.save(narrow.model, setup.plan())
