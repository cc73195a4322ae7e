"""The one evaluator. It streams: no model's outputs are kept beyond their batch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from unitprune import backend
from unitprune.backend import sublayers
from unitprune.backend.tensors import Tensor, to_numpy
from unitprune.graph.execution import fixed_batch
from unitprune.graph.execution.network import Network
from unitprune.inputs.examples import Chunk, Examples
from unitprune.methods.evaluation import metrics
from unitprune.methods.evaluation.metrics import Batch, Metric
from unitprune.methods.task.description import Task

# From a model's flat inputs to its flat outputs, as an exported file computes them.
Runner = Callable[[list[np.ndarray]], Sequence[np.ndarray]]


class Evaluator:
    """Evaluates a model with the weights it has at the time. It compiles once.

    Args:
        network: The model: the task's own, or a pruned copy.
        task: Its task.
        measures: The metrics. By default the loss, and the first output's accuracy
            and top-5 accuracy.
        runner: Computes the outputs in the model's place. Their masks stay its own.
    """

    def __init__(
        self,
        network: Network,
        task: Task,
        measures: Sequence[Metric] | None = None,
        runner: Runner | None = None,
    ) -> None:
        self._network, self._task, self._runner = network, task, runner
        self._metrics = measures or [
            *loss_and_accuracy(task),
            metrics.TopFive(task, task.order[0]),
        ]
        self._layer_states = sublayers.states(network.model)
        self._step = backend.compiled(self._measure, network.model.variables)

    def __call__(self, examples: Examples) -> list[float]:
        """The value of each metric."""
        for metric in self._metrics:
            metric.reset()
        # As in `Model.evaluate`, a stateful layer's state runs through all batches.
        carried = list(map(to_numpy, self._layer_states))
        for chunk in self._chunks(examples):
            given = list(self._runner(chunk.inputs)) if self._runner else []
            measured, carried = self._step(
                (chunk.inputs, self._task.targets(chunk), given),
                [metric.state for metric in self._metrics],
                carried,
            )
            for metric, each in zip(self._metrics, measured, strict=True):
                metric.record(each)
        results = [metric.result(examples.workers) for metric in self._metrics]
        return require_finite(np.array(results)).tolist()

    def _chunks(self, examples: Examples) -> Iterator[Chunk]:
        if any(metric.depends_on_batches for metric in self._metrics):
            return examples.keras_batches("evaluating", self._network.fixed_batch)
        own = examples.own_chunks(self._network.chunk_size(), "evaluating")
        return (chunk for _, chunk in own)

    def _measure(
        self, batch: Any, states: Any, carried: list[Tensor]
    ) -> tuple[list[list[Tensor]], list[Tensor]]:
        """What a chunk adds to each metric, and the layers' states after it."""
        (inputs, targets, given), network = batch, self._network
        with fixed_batch.carrying(self._layer_states, carried) as reached:
            values = network.predict(inputs)
        if given:
            values = list(map(network.remask, network.outputs, given, values))
        measured = [
            list(metric.measure(state, Batch(values, targets)))
            for metric, state in zip(self._metrics, states, strict=True)
        ]
        return measured, [reached[id(state)] for state in self._layer_states]


def loss_and_accuracy(task: Task) -> list[Metric]:
    """The two figures that the experiments record."""
    first = task.order[0]
    if not task.outputs[first].classifies:
        raise ValueError(
            f"This needs an accuracy, but output {task.outputs[first].name!r} is taken "
            f"as {task.outputs[first].kind}. Use a classifier, with class labels."
        )
    return [metrics.TotalLoss(task), metrics.Accuracy(task, first)]


def require_finite(figures: np.ndarray) -> np.ndarray:
    """Refuses a loss or a metric that is NaN or infinite."""
    if not np.isfinite(figures).all():
        raise ValueError(
            "The loss is not finite, or a metric is not. Check the model's weights, "
            "the data and the labels for NaN and infinity; if training led here, "
            "lower `lr`."
        )
    return figures
