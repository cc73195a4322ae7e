"""A training run in a folder, from its start or checkpoint to its `model.keras`."""

import dataclasses
import logging
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from unitprune import backend
from unitprune.backend import optimizer_slots
from unitprune.experiments.common import provenance
from unitprune.experiments.common.setup import Setup
from unitprune.experiments.common.store import Store
from unitprune.graph.groups.structure import Group, Structure
from unitprune.graph.surgery import planning, shrink
from unitprune.graph.surgery.edits import Edits
from unitprune.graph.surgery.plan import Plan
from unitprune.methods import masks
from unitprune.methods.evaluation import assessment
from unitprune.methods.evaluation.evaluator import Evaluator
from unitprune.models import model_files, remote, run_folder
from unitprune.models.run_folder import RunRecord
from unitprune.training import batch_norm, optimization, recovery
from unitprune.training.checkpoints import Checkpointer, Periods
from unitprune.training.hooks import AveragedWeights, Hook
from unitprune.training.loop import Loop, supervised
from unitprune.training.narrowing import Narrowing
from unitprune.training.summaries import Logger, Summaries
from unitprune.utils import files

_log = logging.getLogger(__name__)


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

    def __str__(self) -> str:
        return (
            f"After {self.steps:,} training steps: test accuracy "
            f"{self.test_accuracy:.2%}, test loss {self.test_loss:.4f}.\n{self.macs:,} "
            f"MACs ({self.macs / max(self.full_macs, 1):.1%}) and {self.params:,} "
            f"parameters ({self.params / self.full_params:.1%}).\nModel: "
            f"{self.model_path}"
        )


_FIGURES = [field.name for field in dataclasses.fields(Outcome)[1:]]


def save_outcome(
    store: Store[Any],
    setup: Setup,
    narrow: Structure,
    plan: Plan,
    steps: int,
    loss: float,
    accuracy: float,
) -> Outcome:
    """Writes the final model, and beside it its plan, its figures and the config."""
    path = store.folder / run_folder.MODEL
    sizes = *assessment.sizes(narrow), *assessment.sizes(setup.structure)
    outcome = Outcome(remote.address(path), steps, loss, accuracy, *sizes)
    figures = {name: getattr(outcome, name) for name in _FIGURES}
    model_files.save_model(narrow.model, path)
    files.write(store.folder / run_folder.PLAN, plan.to_json())
    files.write(store.folder / run_folder.RESULTS, files.to_json(figures, version=1))
    store.save_config()
    return outcome


class Run:
    """Opens a run in a claimed folder. Nothing is written if it does not fit there.

    Args:
        store: The folder.
        command: The experiment's name.
        setup: The model, uncompiled, and its data.
        settings: The experiment's own settings that the weights depend on.
        optimizer: A new optimizer.
        loss: What training minimises. None means cross-entropy, as in evaluation.
        periods: The run's length, and when it saves.
        mixed_precision: As for `Loop`.
    """

    def __init__(
        self,
        store: Store[RunRecord],
        command: str,
        setup: Setup,
        settings: Mapping[str, Any],
        optimizer: keras.Optimizer,
        loss: Any,
        periods: Periods,
        mixed_precision: bool,
    ) -> None:
        self._store, self._command = store, command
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
            **setup.batch_settings(),
            **setup.settings("seed"),
            **provenance.training_settings(loss),
        }
        self._task = optimization.with_loss(setup.collector.task, loss)
        self._checkpoint = self._begin_or_resume(
            RunRecord(
                command, model.name, setup.datasets.info, provenance.plain(settings)
            )
        )
        with backend.scope(model):
            model.compile(optimizer_slots.like(optimizer), jit_compile=False)
            model.optimizer.build(model.trainable_weights)
        self._evaluator = Evaluator(setup.structure.network, setup.collector.task)
        self.summaries = Summaries(store.folder / "tb")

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
            figures = {}
            for prefix, subset in (("val", "subset_val2"), ("test", "subset_test")):
                loss, accuracy, _ = self._evaluator(self._setup.examples[subset])
                figures.update({f"{prefix}_loss": loss, f"{prefix}_acc": accuracy})
            keep = masks.current(self._setup.structure)
            for name, group in (layers or {}).items():
                live = keep[group.ids]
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
        if narrows and optimizer_slots.is_elementwise(setup.model.optimizer):
            hooks = [*hooks, narrowing]
        hooks = [*hooks, AveragedWeights(last_step)]
        statistics = batch_norm.Statistics(
            setup.structure.network,
            lambda: setup.datasets.training_batches(0),
            setup.datasets.steps_per_epoch,
        )
        checkpointer = Checkpointer(
            self._store.folder,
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
            supervised(self._task),
            [*hooks, checkpointer],
            self._mixed_precision,
        )
        if self._checkpoint is not None:
            plan = checkpointer.restore(self._checkpoint)
            masks.apply(setup.structure, planning.keep_of(setup.structure, plan))
        self._store.save_config()
        if outcome := self._earlier_outcome():
            self.summaries.close()
            return outcome
        self.summaries.text("architecture", setup.describe())
        first_step = int(setup.model.optimizer.iterations.numpy())
        loop.run(
            setup.datasets.training_batches(first_step, setup.workers),
            last_step,
            self._command,
        )
        statistics.fit()
        return self._finish()

    def _begin_or_resume(self, record: RunRecord) -> pathlib.Path | None:
        """Saves the record. Returns the checkpoint to go on from, if there is one."""
        store, periods = self._store, self._periods
        saved = recovery.saved_periods(store.folder)
        if store.record is None or not saved:
            # A start that was cut off leaves at most a part of one checkpoint.
            indexes = sorted(path.name for path in store.folder.glob("ckpt-*.index"))
            results = [run_folder.MODEL, run_folder.PLAN, *indexes[1:]]
            store.refuse(results, "but no `checkpoint` file to resume from")
            store.save(record)
            model_files.save_model(self._setup.model, store.folder / run_folder.INITIAL)
            return None
        if store.record.command != record.command:
            store.refuse([record.FILE_NAME], f"from `{store.record.command}`")
        advice = "Only a run's length and logging may change."
        store.require_same(store.record.settings, record.settings, advice)
        if saved[-1] > periods.count:
            raise ValueError(
                f"The run in {store.folder} has made {saved[-1] * periods.steps} "
                f"steps, so it cannot end at {periods.last_step}. Lengthen it, or use "
                "another --outdir."
            )
        checkpoint = recovery.newest_whole(store.folder)
        _log.info("Resuming from %s.", checkpoint)
        store.save(record)  # The data may have moved.
        return checkpoint

    def _earlier_outcome(self) -> Outcome | None:
        """That of a run which has already ended here, if its files are all there."""
        folder, checkpoint = self._store.folder, self._checkpoint
        model, results = folder / run_folder.MODEL, folder / run_folder.RESULTS
        has_files = model_files.is_model(model) and (folder / run_folder.PLAN).exists()
        if not (checkpoint and has_files and run_folder.is_final(checkpoint)):
            return None
        stored = files.from_json(results.read_bytes(), 1, _FIGURES, results)
        outcome = Outcome(remote.address(model), *(stored[name] for name in _FIGURES))
        return outcome if outcome.steps == self._periods.last_step else None

    def _finish(self) -> Outcome:
        setup, steps = self._setup, self._periods.last_step
        loss, accuracy, _ = self._evaluator(setup.examples["dataset_test"])
        self.summaries.scalars(steps, {"test_loss_all": loss, "test_acc_all": accuracy})
        self.summaries.close()
        edits = Edits(masks.current(setup.structure))
        narrow = shrink.shrink(setup.structure, edits, setup.examples["subset_val"])
        return save_outcome(
            self._store, setup, narrow.structure, setup.plan(), steps, loss, accuracy
        )
