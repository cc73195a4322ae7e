"""The base of the training loop's hooks."""

from collections.abc import Mapping
from typing import Any

import keras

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
