"""The base of the training loop's hooks."""

from collections.abc import Mapping
from typing import Any

import keras

Logs = Mapping[str, Any] | None


class Hook(keras.callbacks.Callback):
    """A Keras callback whose state goes into checkpoints.

    It reads the step from the optimizer, so it works under `Model.fit` too.
    """

    @property
    def step(self) -> int:
        """The number of updates so far."""
        return int(self.model.optimizer.iterations.numpy())

    def get_state(self) -> dict[str, Any]:
        """Named numbers, arrays or strings, always with the same names and shapes."""
        return {}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Takes back what `get_state` gave."""
