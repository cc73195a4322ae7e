"""The user's metric on their validation data."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from unitprune.graph.examples import Examples
from unitprune.graph.structure import Structure
from unitprune.methods.distance import Output, as_array
from unitprune.methods.objective import CrossEntropy, per_output

_ACCURACY = ("accuracy", "acc")


def predict(
    structure: Structure, examples: Examples
) -> tuple[list[np.ndarray], list[Any]]:
    """A model's outputs on all examples, and the labels of each chunk."""
    network = structure.network
    run = network.compiled_predict()
    outputs, labels = [], []
    for chunk in examples.chunks(network.chunk_size(), "predicting"):
        outputs.append([as_array(x) for x in run(chunk.inputs)])
        labels.append(chunk.labels)
    return [np.concatenate(parts) for parts in zip(*outputs, strict=True)], labels


class Validation:
    """A metric of a model's first output.

    Args:
        structure: The full model.
        data: Labelled examples.
        metric: A Keras metric, its name, or a function of labels and predictions.
            None means the model's first compiled metric or, without one, accuracy
            or the mean squared error.
        output: What the first output is.

    Attributes:
        name: The metric's name.
        before: Its value for the full model.
    """

    def __init__(self, structure: Structure, data: Any, metric: Any, output: Output):
        self._examples, self._output = Examples(structure.model, data), output
        self._size = structure.network.chunk_size()
        self._labels = lambda labels: per_output(structure, labels, "labels")[0]
        if self._examples.first(1).labels is None:
            raise ValueError(
                "`validation_data` needs labels. Pass it as `(x, y)` pairs."
            )
        if metric is None:
            usual = "mean_squared_error" if output.kind == "regression" else "accuracy"
            metric = _compiled_metric(structure) or usual
        self._metric = metric if metric in _ACCURACY else keras.metrics.get(metric)
        self.name = getattr(
            self._metric, "name", getattr(metric, "__name__", str(metric))
        )
        labels, predictions = self._predict(structure)
        self.before = self._value(labels, predictions)
        # A metric does not say which way is better, but wrong answers show it.
        shuffled = np.random.default_rng(0).permutation(predictions)
        self._sign = 1 if self.before >= self._value(labels, shuffled) else -1

    def __call__(self, structure: Structure) -> float:
        """The metric of a model."""
        return self._value(*self._predict(structure))

    def of(self, run: Callable[[list[np.ndarray]], np.ndarray]) -> float:
        """The metric of any function from the model's inputs to its first output."""
        chunks = self._examples.chunks(self._size, "validating")
        pairs = [(self._labels(chunk.labels), run(chunk.inputs)) for chunk in chunks]
        return self._value(*map(np.concatenate, zip(*pairs, strict=True)))

    def drop(self, value: float) -> float:
        """How much worse a value is than the full model's."""
        return self._sign * (self.before - value)

    def _predict(self, structure: Structure) -> tuple[np.ndarray, np.ndarray]:
        outputs, chunks = predict(structure, self._examples)
        return np.concatenate(list(map(self._labels, chunks))), outputs[0]

    def _value(self, labels: np.ndarray, predictions: np.ndarray) -> float:
        if self._metric in _ACCURACY:
            kind = self._output.kind
            entropy = CrossEntropy("logits" if kind == "regression" else kind)
            entropy.check(labels, predictions.shape)
            value = entropy.correct(labels, predictions)
        elif isinstance(self._metric, keras.Metric):
            self._metric.reset_state()
            value = self._metric(labels, predictions)
        else:
            value = self._metric(labels, predictions)
        return float(np.mean(keras.ops.convert_to_numpy(value)))


def _compiled_metric(structure: Structure) -> Any:
    model = structure.model
    if not model.compiled or len(structure.network.outputs) > 1:
        return None
    metrics = model.get_compile_config().get("metrics")
    first = metrics[0] if isinstance(metrics, list) and metrics else None
    try:
        return (
            first if first is None or first in _ACCURACY else keras.metrics.get(first)
        )
    except (TypeError, ValueError) as error:
        raise ValueError(
            "Cannot copy the model's compiled metric. Pass the metric as `metric=`."
        ) from error
