"""The base of the training loop's hooks, and the one that every run has."""

from collections.abc import Mapping
from typing import Any

import keras

from unitprune.backend import optimizer_slots

Logs = Mapping[str, Any] | None


class Hook(keras.callbacks.Callback):
    """A Keras callback whose state goes into checkpoints.

    It counts steps from the optimizer's, so it works under `Model.fit` too.
    """

    _first_step = 0

    def catch_up(self, changes: bool = False) -> None:
        """Call it before reading the model, or with `changes` before altering it.

        A run that trains a narrow copy puts its own function here.
        """

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._first_step = int(self.model.optimizer.iterations.numpy())

    def step(self, batch: int) -> int:
        """The number of updates before the epoch's batch of this number."""
        return self._first_step + batch

    def get_state(self) -> dict[str, Any]:
        """Named numbers, arrays or strings, always with the same names and shapes."""
        return {}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Takes back what `get_state` gave."""


class AveragedWeights(Hook):
    """Under `use_ema`, ends a run with the weights' averages, as `fit` does."""

    def __init__(self, last_step: int) -> None:
        super().__init__()
        self._last_step = last_step

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        optimizer = optimizer_slots.inner(self.model.optimizer)
        if self.step(batch) + 1 == self._last_step and optimizer.use_ema:
            self.catch_up(changes=True)
            optimizer.finalize_variable_values(optimizer_slots.variables_of(optimizer))
