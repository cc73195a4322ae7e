"""A model's loss and accuracy."""

from typing import Any

import keras
import numpy as np

from unitprune.graph import backend
from unitprune.graph.backend import Tensor
from unitprune.graph.examples import Examples
from unitprune.graph.structure import Structure
from unitprune.methods.objective import Objective


class Evaluator:
    """Evaluates a model with the weights it has at the time. It compiles once."""

    def __init__(self, structure: Structure, objective: Objective) -> None:
        network = structure.network
        self._size, self._objective = network.chunk_size(), objective

        def totals(batch: Any) -> Tensor:
            inputs, labels = batch
            outputs = network.predict(inputs)
            top5 = objective.top5_total(labels, outputs)
            return keras.ops.concatenate(
                [objective.totals(labels, outputs), top5[None]]
            )

        self._totals = backend.compiled(totals)

    def __call__(self, examples: Examples) -> tuple[float, float]:
        """The loss and the accuracy, each a mean over the examples."""
        return self.with_top5(examples)[:2]

    def with_top5(self, examples: Examples) -> tuple[float, float, float]:
        """Those, and the accuracy within the five likeliest classes."""
        count, totals = 0, np.zeros(3)
        for _, chunk in examples.own_chunks(self._size, "evaluating"):
            found = self._totals((chunk.inputs, self._objective.labels(chunk)))
            totals += keras.ops.convert_to_numpy(found)
            count += chunk.size
        *sums, size = examples.team.total(np.append(totals, count))
        loss, accuracy, top5 = require_finite(np.array(sums) / size).tolist()
        return loss, accuracy, top5


def require_finite(figures: np.ndarray) -> np.ndarray:
    """Refuses a loss that is NaN or infinite."""
    if not np.isfinite(figures).all():
        raise ValueError(
            "The loss is not finite. Check the model's weights and the data for NaN "
            "and infinity; if training led here, lower `lr`."
        )
    return figures
