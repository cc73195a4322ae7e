"""Saves and restores everything that the next step depends on."""

import dataclasses
import pathlib
import shutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from unitprune.graph.surgery.plan import Plan
from unitprune.models import remote, run_folder
from unitprune.training import batch_norm, recovery
from unitprune.training.hooks import Hook, Logs
from unitprune.utils import files

_AVERAGES = "moving_averages"


@dataclasses.dataclass(frozen=True)
class Periods:
    """A run as equal periods (epochs, or pruned units), which number its checkpoints.

    Attributes:
        counter: The name under which the next period, from 1, is saved.
        steps: The steps in a period.
        count: The periods in the run.
        save_every: The periods between checkpoints. The last one is saved too.
        keep: How many of the newest checkpoints stay. None keeps all.
    """

    counter: str
    steps: int
    count: int
    save_every: int
    keep: int | None

    @property
    def last_step(self) -> int:
        """The number of steps in the run."""
        return self.steps * self.count


class Checkpointer(Hook):
    """Writes `ckpt-<period>`. It must come after the hooks whose state it saves.

    The last checkpoint has batch norm statistics that fit its weights, and beside
    them the moving averages with which a lengthened run goes on.

    Args:
        folder: The run folder.
        periods: When to save.
        plan: Gives the current plan.
        hooks: The other hooks.
        statistics: Those of the model's batch norm.
        before_save: Called first, to flush what else must not lag behind.
        writes: False for a worker that is not the chief.
    """

    def __init__(
        self,
        folder: pathlib.Path,
        periods: Periods,
        plan: Callable[[], Plan],
        hooks: Sequence[Hook],
        statistics: batch_norm.Statistics,
        before_save: Callable[[], None],
        writes: bool = True,
    ) -> None:
        super().__init__()
        self._folder, self._periods, self._plan = folder, periods, plan
        self._hooks, self._before_save, self._writes = hooks, before_save, writes
        self._statistics = statistics

    def restore(self, checkpoint: pathlib.Path) -> Plan:
        """Restores the model, its optimizer and the hooks. Returns the plan."""
        plan = run_folder.restore(checkpoint, self.model, self.model.optimizer)
        for hook in self._hooks:
            names = hook.get_state()
            hook.set_state({n: run_folder.read_value(checkpoint, n) for n in names})
        stored = (name for name, _ in tf.train.list_variables(str(checkpoint)))
        if any(name.startswith(_AVERAGES) for name in stored):
            self._statistics.assign(
                run_folder.read_value(checkpoint, f"{_AVERAGES}/{index}")
                for index in range(len(self._statistics.variables))
            )
        if self._writes:
            recovery.make_newest(checkpoint)
        return plan

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        period, within = divmod(self.step(batch) + 1, self._periods.steps)
        due = period % self._periods.save_every == 0 or period == self._periods.count
        if due and not within:
            self.catch_up()
            self._save(period)
            remote.publish(self._folder)

    def _values(self, period: int) -> Mapping[str, Any]:
        values = {
            "identity": run_folder.identity(self._folder),
            "plan": self._plan().to_json(),
            self._periods.counter: period + 1,
        }
        for hook in self._hooks:
            values.update(hook.get_state())
        return {name: tf.Variable(value) for name, value in values.items()}

    def _save(self, period: int) -> None:
        for weight in self.model.weights:
            is_float = "float" in weight.dtype
            if is_float and not keras.ops.all(keras.ops.isfinite(weight)):
                raise ValueError(
                    f"{weight.path} is not finite after step "
                    f"{period * self._periods.steps}, so it is not saved. Earlier "
                    "checkpoints are intact. Lower `lr`."
                )
        self._before_save()
        if not self._writes:
            return
        if period == self._periods.count:
            with self._statistics.fitted() as averages:
                self._write(period, averages)
        else:
            self._write(period, averages=())

    def _write(self, period: int, averages: Sequence[np.ndarray]) -> None:
        tracked = run_folder.variable_lists(self.model, self.model.optimizer)
        if averages:
            tracked[_AVERAGES] = [tf.Variable(values) for values in averages]
        checkpoint = tf.train.Checkpoint(**tracked, **self._values(period))
        # The manager names a checkpoint as the newest only once it is whole, and
        # deletes older ones only after that.
        manager = tf.train.CheckpointManager(
            checkpoint, self._folder, self._periods.keep
        )
        try:
            with files.writing(self._folder / f"ckpt-{period}", tf.errors.OpError):
                manager.save(period)
        finally:
            for leftover in self._folder.glob("ckpt-*_temp"):
                shutil.rmtree(leftover, ignore_errors=True)
