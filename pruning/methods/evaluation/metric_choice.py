"""Chooses the metrics that guard each output, and finds which way they improve."""

import dataclasses
from typing import Any

import keras
import numpy as np

from unitprune.backend.tensors import as_array, to_numpy
from unitprune.methods.evaluation import metrics
from unitprune.methods.evaluation.metrics import Batch, Metric
from unitprune.methods.task import by_output, evidence, losses
from unitprune.methods.task.description import Task
from unitprune.methods.task.outputs import Output
from unitprune.utils import checks
from unitprune.utils.workers import ALONE


def choose(task: Task, batch: Batch, wanted: Any = None) -> list[Metric]:
    """Metrics for every output that has labels. The first output's comes first.

    Args:
        task: The model's task.
        batch: The full model's outputs on some labelled examples.
        wanted: The user's metric for the first such output, or a dict or a list with
            one for each output.
    """
    labelled = [index for index in task.order if index in batch.targets.labels]
    named: list[Any] = [None] * len(task.outputs)
    if not keras.tree.is_nested(wanted):
        named[labelled[0]] = wanted
    else:
        named = by_output.spread(task.network, wanted, "metrics")
    found = []
    for index in labelled:
        if named[index] is None:
            found += _usual(task, index, batch)
        else:
            found += [_named(task, index, x) for x in keras.tree.flatten(named[index])]
    for metric in found:
        _prepare(metric, batch)
    return found


def _named(task: Task, index: int, wanted: Any) -> Metric:
    output = task.outputs[index]
    if evidence.is_accuracy(wanted):
        if output.classifies or output.kind == "discrete":
            return metrics.Accuracy(task, index)
        raise ValueError(
            f"Output {output.name!r} is taken as {output.kind}, which has no accuracy. "
            "Name another metric, or say what the output is with `outputs=`."
        )
    metric = keras.metrics.get(wanted)
    if isinstance(metric, keras.Metric) or evidence.stock_name(metric):
        return _from_keras(task, index, wanted, weighted=True)
    return metrics.WholeData(task, index, metric)


def _usual(task: Task, index: int, batch: Batch) -> list[Metric]:
    """The first compiled metric or a stand-in, and for a classifier the mean recall."""
    output, compiled = task.outputs[index], task.compiled[index]
    has_weights = index in batch.targets.weights
    decides = _has_class_labels(output, compiled.loss, batch, index)
    found: list[Metric]
    if compiled.weighted_metrics and (has_weights or not compiled.metrics):
        first = _by_shapes(compiled.weighted_metrics[0], batch, index)
        found = [_from_keras(task, index, first, weighted=True)]
    elif compiled.metrics:
        first = _by_shapes(compiled.metrics[0], batch, index)
        found = [_from_keras(task, index, first, weighted=False)]
        if has_weights:  # Keras leaves them out of `metrics`, but they must count.
            found.append(_from_keras(task, index, first, weighted=True))
            found[-1].name = f"weighted_{found[-1].name}"
    elif decides or output.kind == "discrete":
        found = [metrics.Accuracy(task, index)]
    elif compiled.loss is not None:
        found = [metrics.OutputLoss(task, index)]
    elif output.classifies:
        with_loss = dataclasses.replace(compiled, loss=losses.usual_loss(output))
        every = [with_loss] * len(task.outputs)
        found = [metrics.OutputLoss(dataclasses.replace(task, compiled=every), index)]
    else:
        found = [_from_keras(task, index, "mean_squared_error", weighted=True)]
    return [*found, metrics.MeanRecall(task, index)] if decides else found


def _has_class_labels(output: Output, loss: Any, batch: Batch, index: int) -> bool:
    """Whether each of a classifier's decisions is right or wrong by its label."""
    if not output.classifies or evidence.stock_name(loss) == "ctc":
        return False
    given, values = to_numpy(batch.targets.labels[index]), batch.values[index]
    count = int(np.prod(values.shape))
    if losses.is_sparse(given, values):
        return given.size * values.shape[-1] == count
    if given.size != count:
        return False
    return output.is_multiclass or bool(np.isin(given, (-1, 0, 1)).all())


def _by_shapes(metric: Any, batch: Batch, index: int) -> Any:
    """The class that `compile` picks for "accuracy". Other metrics stay as they are."""
    if not evidence.is_accuracy(metric):
        return metric
    given, values = batch.targets.labels[index], batch.values[index]
    if values.shape[-1] == 1:
        return keras.metrics.BinaryAccuracy(name=metric)
    if len(given.shape) < len(values.shape) or given.shape[-1] == 1:
        return keras.metrics.SparseCategoricalAccuracy(name=metric)
    return keras.metrics.CategoricalAccuracy(name=metric)


def _from_keras(task: Task, index: int, identifier: Any, weighted: bool) -> Metric:
    metric = keras.metrics.get(identifier)
    name = getattr(metric, "name", None) or getattr(metric, "__name__", "metric")
    if not isinstance(metric, keras.Metric):
        metric = keras.metrics.MeanMetricWrapper(metric)
    return metrics.KerasMetric(task, index, metric, name, weighted)


def _prepare(metric: Metric, batch: Batch) -> None:
    """Tries a metric on one batch, and learns its direction if it does not say."""
    output, given = (
        metric.task.outputs[metric.index],
        batch.targets.labels[metric.index],
    )
    try:
        metric.prepare(batch)
        actual = _value(metric, batch, batch.values[metric.index])
    except Exception as error:  # Each backend has errors of its own for bad shapes.
        raise ValueError(
            f"Cannot compute {metric.name} from labels of shape {tuple(given.shape)} "
            f"and output {output.name!r} of shape "
            f"{tuple(batch.values[metric.index].shape)}. Check the labels, or name "
            f"another `metric`. ({checks.cause(error)})"
        ) from error
    if metric.higher_is_better is None and output.kind != "discrete":
        ideal = _ideal(output, given, batch.values[metric.index])
        good = actual if ideal is None else _value(metric, batch, ideal)
        start = as_array(batch.values[metric.index]) if ideal is None else ideal
        bad = _value(metric, batch, _spoiled(output, start))
        # After a tie, or NaN, a change in either direction counts as a loss.
        metric.higher_is_better = good > bad if good > bad or good < bad else None


def _value(metric: Metric, batch: Batch, values: Any) -> float:
    """The metric of one batch, if its output had these values."""
    every = list(batch.values)
    every[metric.index] = keras.ops.convert_to_tensor(values)
    metric.reset()
    metric.record(metric.measure(metric.state, Batch(every, batch.targets)))
    return metric.result(ALONE)


def _ideal(output: Output, given: Any, values: Any) -> np.ndarray | None:
    """The output of a model that is nearly always right, if the labels show that."""
    given, shape = as_array(given), tuple(values.shape)
    if output.classifies and given.size * shape[-1] == np.prod(shape) != given.size:
        given = (given.reshape(*shape[:-1], 1) == np.arange(shape[-1])).astype("f")
    if given.size != np.prod(shape):
        return None
    if not output.classifies:
        return given.reshape(shape)
    p = np.clip(given.reshape(shape), 1e-3 / shape[-1], 1 - 1e-3)
    return np.log(p / (1 - p)) if output.kind.endswith("logits") else p


def _spoiled(output: Output, values: np.ndarray) -> np.ndarray:
    """Values that are plainly worse than these."""
    if output.is_multiclass:
        return np.roll(values, 1, axis=-1)
    if output.is_binary:
        return 1 - values if output.kind == "sigmoid" else -values
    noise = np.random.default_rng(0).standard_normal(values.shape, np.float32)
    return values + 3 * output.spread * noise
