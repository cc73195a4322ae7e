"""Metrics that stream. Keras computes each one that a model was compiled with."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from unitprune.backend import keras_internals
from unitprune.backend.tensors import Tensor, to_numpy
from unitprune.methods.task import evidence, labels, losses, weighting
from unitprune.methods.task.description import Targets, Task
from unitprune.methods.task.outputs import with_last_axis
from unitprune.utils.workers import Workers


class Batch(NamedTuple):
    """A model's flat outputs for some examples, and their targets."""

    values: Sequence[Tensor]
    targets: Targets


class Metric:
    """A figure of one output. By default it is the ratio of two sums over batches.

    Attributes:
        name: Its name.
        index: The output's index.
        higher_is_better: Or None, if that is not known.
        depends_on_batches: Whether other batches would give another value.
        state: Tensors that `measure` is given, and `record` may replace.
    """

    higher_is_better: bool | None = True
    depends_on_batches = False

    def __init__(self, task: Task, index: int, name: str) -> None:
        self.task, self.index, self.name = task, index, name
        self.state: list[Tensor] = []
        self._sums: Any = 0

    def prepare(self, batch: Batch) -> None:
        """Sees one batch, uncompiled, before the first `reset`."""
        self.measure(self.state, batch)

    def reset(self) -> None:
        """Forgets all batches."""
        self._sums = 0

    def measure(self, state: Sequence[Tensor], batch: Batch) -> list[Tensor]:
        """What one batch adds. It is compiled, so it must change nothing."""
        raise NotImplementedError

    def record(self, measured: list[Tensor]) -> None:
        """Takes in what `measure` gave."""
        self._sums += np.array(list(map(to_numpy, measured)), np.float64)

    def result(self, workers: Workers) -> float:
        """The value for all batches of all processes since the `reset`."""
        total, count = workers.total(np.zeros(2) + self._sums)
        return float(total / count) if count else 0.0

    def _labels_values_weights(
        self, batch: Batch
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The output's labels, values and sample weights."""
        targets, index = batch.targets, self.index
        return targets.labels[index], batch.values[index], targets.weights.get(index)

    def _position_weights(self, batch: Batch, template: Tensor) -> Tensor:
        """The sample weights, with 0 at padded steps and for an ignored class."""
        given, values, weights = self._labels_values_weights(batch)
        ignored = labels.ignored_class(self.task.compiled[self.index].loss)
        counted = None if ignored is None else keras.ops.not_equal(given, ignored)
        mask = self.task.mask(self.index, values)
        return weighting.position_weights(template, mask, weights, counted)


class TotalLoss(Metric):
    """The mean of each example's own loss, over all outputs."""

    higher_is_better = False

    def __init__(self, task: Task) -> None:
        super().__init__(task, task.order[0], "loss")

    def measure(self, state: Sequence[Tensor], batch: Batch) -> list[Tensor]:
        each = self.task.example_losses(batch.targets, batch.values)
        each = keras.ops.cast(each, "float32")
        return [keras.ops.sum(each), keras.ops.sum(keras.ops.ones_like(each))]


class OutputLoss(Metric):
    """One output's compiled loss, averaged over batches as `evaluate` does."""

    higher_is_better = False

    def __init__(self, task: Task, index: int) -> None:
        self._loss = losses.as_object(task.compiled[index].loss)
        super().__init__(task, index, self._loss.name)
        self.depends_on_batches = (
            evidence.family_of(self._loss) is None
            or self._loss.reduction not in ("sum_over_batch_size", "mean")
            or task.outputs[index].tensor in task.network.masked
            or labels.ignored_class(self._loss) is not None
        )

    def measure(self, state: Sequence[Tensor], batch: Batch) -> list[Tensor]:
        given, values, weights = self._labels_values_weights(batch)
        size = keras.ops.cast(keras.ops.shape(values)[0], "float32")
        loss = keras.ops.mean(self._loss(given, values, weights))
        return [keras.ops.cast(loss, "float32") * size, size]


class Accuracy(Metric):
    """The share of right decisions, by the threshold that suits the output."""

    def __init__(self, task: Task, index: int) -> None:
        output = task.outputs[index]
        has_tags = output.is_binary and _width(task, index) != 1
        super().__init__(task, index, "binary_accuracy" if has_tags else "accuracy")

    def measure(self, state: Sequence[Tensor], batch: Batch) -> list[Tensor]:
        right = keras.ops.cast(
            self._is_right(*self._labels_values_weights(batch)[:2]), "float32"
        )
        weights = self._position_weights(batch, right)
        return [keras.ops.sum(right * weights), keras.ops.sum(weights)]

    def _is_right(self, given: Tensor, values: Tensor) -> Tensor:
        output = self.task.outputs[self.index]
        if output.kind == "discrete":
            given = keras.ops.cast(given, values.dtype)
            return keras.ops.equal(
                keras.ops.reshape(given, keras.ops.shape(values)), values
            )
        truth = losses.true_decisions(output, given, values)
        return keras.ops.equal(truth, output.decisions(values))


class TopFive(Accuracy):
    """The share for which fewer than five classes seem likelier than the right one."""

    def _is_right(self, given: Tensor, values: Tensor) -> Tensor:
        output = self.task.outputs[self.index]
        if not output.is_multiclass:
            return super()._is_right(given, values)
        truth = keras.ops.maximum(losses.true_decisions(output, given, values), 0)
        chosen = keras.ops.one_hot(truth[..., 0], values.shape[-1], dtype=values.dtype)
        own = keras.ops.sum(chosen * values, axis=-1, keepdims=True)
        return keras.ops.sum(keras.ops.cast(values > own, "int32"), axis=-1) < 5


class MeanRecall(Metric):
    """The mean over classes of the share of each that is found: balanced accuracy.

    A binary value has the two classes yes and no.
    """

    def __init__(self, task: Task, index: int) -> None:
        super().__init__(task, index, "mean_recall")

    def measure(self, state: Sequence[Tensor], batch: Batch) -> list[Tensor]:
        output, (given, values, _) = (
            self.task.outputs[self.index],
            self._labels_values_weights(batch),
        )
        truth = losses.true_decisions(output, given, values)
        right = keras.ops.cast(
            keras.ops.equal(truth, output.decisions(values)), "float32"
        )
        weights = self._position_weights(batch, right)
        count = with_last_axis(values).shape[-1]
        if output.is_binary:
            truth, count = truth + 2 * keras.ops.arange(count, dtype="int32"), 2 * count
        classes = keras.ops.reshape(keras.ops.clip(truth, 0, count - 1), [-1])
        return [
            keras.ops.segment_sum(keras.ops.reshape(x, [-1]), classes, count)
            for x in (right * weights, weights)
        ]

    def result(self, workers: Workers) -> float:
        found, counts = workers.total(self._sums)
        present = counts > 0
        return (
            float(np.mean(found[present] / counts[present])) if present.any() else 0.0
        )


class KerasMetric(Metric):
    """Any `keras.Metric`. It runs statelessly, so the user's object keeps its state."""

    def __init__(
        self, task: Task, index: int, metric: keras.Metric, name: str, weighted: bool
    ) -> None:
        super().__init__(task, index, name)
        self._metric, self._weighted = metric, weighted
        self._is_stock = type(metric).__module__.startswith("keras.")
        self.higher_is_better = keras_internals.higher_is_better(metric)
        is_wrapper = type(metric) is keras.metrics.MeanMetricWrapper
        self.depends_on_batches = is_wrapper or not self._is_stock

    def prepare(self, batch: Batch) -> None:
        before = {id(v): to_numpy(v.value).copy() for v in self._metric.variables}
        # Some metrics, such as `F1Score`, make their variables at the first update.
        self._metric.update_state(*self._arguments(batch))
        self._metric.reset_state()
        for variable in self._metric.variables:
            if id(variable) in before:
                variable.assign(before[id(variable)])

    def reset(self) -> None:
        self.state = self._metric.stateless_reset_state()

    def measure(self, state: Sequence[Tensor], batch: Batch) -> list[Tensor]:
        return self._metric.stateless_update_state(state, *self._arguments(batch))

    def record(self, measured: list[Tensor]) -> None:
        self.state = measured

    def result(self, workers: Workers) -> float:
        value = self._metric.stateless_result(self.state)
        return float(np.mean(to_numpy(keras.tree.flatten(value)[0])))

    def _arguments(self, batch: Batch) -> list[Tensor]:
        given, values, weights = self._labels_values_weights(batch)
        if weights is None or not self._weighted:
            return [given, values]
        if self._is_stock and len(weights.shape) < len(values.shape) - 1:
            weights = weighting.position_weights(values[..., 0], weights)
        return [given, values, weights]


class WholeData(Metric):
    """A function of all labels and predictions at once, which therefore are kept."""

    higher_is_better = None

    def __init__(self, task: Task, index: int, function: Callable[..., Any]) -> None:
        super().__init__(task, index, getattr(function, "__name__", "metric"))
        self._function, self._batches = function, list[list[np.ndarray]]()

    def reset(self) -> None:
        self._batches = []

    def measure(self, state: Sequence[Tensor], batch: Batch) -> list[Tensor]:
        given, values, _ = self._labels_values_weights(batch)
        template = with_last_axis(values)[..., 0]
        return [given, values, self._position_weights(batch, template)]

    def record(self, measured: list[Tensor]) -> None:
        self._batches.append(list(map(to_numpy, measured)))

    def result(self, workers: Workers) -> float:
        given, values, weights = map(np.concatenate, zip(*self._batches, strict=True))
        self.reset()
        found = to_numpy(self._function(given, values))
        if found.ndim and len(found) == len(values):
            each = to_numpy(weighting.position_weights(found, weights))
            return float(np.average(found, weights=each))
        if (counts := weights > 0).all() or given.shape[: counts.ndim] != counts.shape:
            return float(found.mean())
        return float(np.mean(self._function(given[counts], values[counts])))


def _width(task: Task, index: int) -> int | None:
    shape = task.network.specs[task.outputs[index].tensor].shape
    return shape[-1] if len(shape) > 1 else 1
