"""Compiles a loaded model with the loss and metrics that its file names.

Names are looked up among Keras's own and the user's registered objects, and nowhere
else, so no code from the file runs.
"""

import logging
from collections.abc import Mapping
from typing import Any

import keras

from unitprune.models.keras2.config import Config, registered
from unitprune.utils import checks

# Keras chooses what these mean from the shapes of the labels and the outputs.
_BY_SHAPE = ("accuracy", "acc", "crossentropy", "ce")


def restore(model: keras.Model, config: Config, keras_2: bool, source: object) -> None:
    """Compiles `model` with all in `config` that is known, and logs what is not.

    Args:
        model: An uncompiled model.
        config: The file's arguments of `compile`.
        keras_2: Whether Keras 2 wrote them.
        source: The file, for the message.
    """
    if type(model).compile is not keras.Model.compile:
        return  # Its arguments are its own.
    unknown: list[str] = []
    loss = _restored(config.get("loss"), keras.losses, unknown)
    if not any(each is not None for each in keras.tree.flatten(loss)):
        loss = None
    metrics = {
        key: _restored(config.get(key), keras.metrics, unknown)
        for key in ("metrics", "weighted_metrics")
    }
    if keras_2:
        metrics = {key: _by_output(each, model) for key, each in metrics.items()}
    metrics = {
        key: _without_gaps(_listed(each, model)) for key, each in metrics.items()
    }
    if unknown:
        logging.getLogger(__name__).warning(
            "%s was compiled with %s, which is not known here and is left out. To use "
            "it, register it with `keras.saving.register_keras_serializable` in a "
            "module, and give that as --import.",
            source,
            checks.listing(dict.fromkeys(unknown)),
        )
    if loss is not None or any(metrics.values()):
        weights = _numbers(config.get("loss_weights")) if loss is not None else None
        model.compile(_optimizer(config), loss, weights, **metrics)


def _numbers(item: Any) -> Any:
    if isinstance(item, Mapping) and "class_name" in item:
        return _numbers(item["config"]["value"])
    if isinstance(item, Mapping):
        return {key: _numbers(each) for key, each in item.items()}
    return list(map(_numbers, item)) if isinstance(item, list) else item


def _restored(item: Any, module: Any, unknown: list[str]) -> Any:
    """Losses or metrics, nested as in the file, with None for those not known."""
    if isinstance(item, Mapping) and item.get("class_name") == "__tuple__":
        item = item["items"] if "items" in item else item["config"]["value"]
    if isinstance(item, list):
        return [_restored(each, module, unknown) for each in item]
    if isinstance(item, Mapping) and "class_name" not in item:
        return {key: _restored(each, module, unknown) for key, each in item.items()}
    try:
        return None if item is None else _one(item, module)
    except (AttributeError, KeyError, TypeError, ValueError):
        kind = "loss" if module is keras.losses else "metric"
        unknown.append(f"the {kind} {_name(item)!r}")
        return None


def _name(item: Any) -> str:
    if not isinstance(item, Mapping):
        return str(item)
    if item["class_name"] == "function":
        return str(item["config"])
    if item["class_name"] == "__lambda__":
        return "<lambda>"
    if item["class_name"] in ("MeanMetricWrapper", "LossFunctionWrapper"):
        return _name(item["config"].get("fn"))
    return item.get("registered_name") or item["class_name"]


def _one(item: Any, module: Any) -> Any:
    """One loss or metric. It raises if that is not known."""
    name = _name(item)
    if isinstance(item, str) and name not in registered():
        if name not in _BY_SHAPE:
            module.get(name)
        return name
    if isinstance(item, str) or item["class_name"] == "function":
        return registered().get(name) or module.get(name)
    config = dict(item["config"])
    if item["class_name"] in ("MeanMetricWrapper", "LossFunctionWrapper"):
        if module is keras.losses:
            return _one(config["fn"], module)
        return _wrapped_metric(config)
    if name in registered():
        kind = registered()[name]
    elif (item.get("module") or "keras").partition(".")[0] in ("keras", "tf_keras"):
        kind = getattr(module, name)
        config.pop("fn", None)  # Keras 2 stored the function behind a class too.
    else:
        raise KeyError(name)
    if config.get("reduction") == "auto":
        config["reduction"] = "sum_over_batch_size"
    return kind.from_config(config)


def _wrapped_metric(config: Config) -> Any:
    """What `compile` made of a function. Keras 2 stores that, and not the function."""
    name, given = config.get("name") or "", _name(config["fn"])
    # Saved before training, Keras 2 resolves "accuracy" with no labels, and wrongly.
    if not name.endswith(given) and name.rpartition("_")[2] in _BY_SHAPE:
        return name.rpartition("_")[2]
    function = _one(config.pop("fn"), keras.metrics)
    extra = {key: x for key, x in config.items() if key not in ("name", "dtype")}
    if not extra:
        return function
    return keras.metrics.MeanMetricWrapper(
        keras.metrics.get(function), name=name, **extra
    )


def _by_output(metrics: Any, model: keras.Model) -> Any:
    """Keras 2 gave a flat list to every output, and Keras 3 wants one for each."""
    if not isinstance(metrics, list) or not metrics:
        return metrics
    names = [None] if isinstance(model, keras.Sequential) else model.output_names
    if not all(isinstance(each, list) for each in metrics):
        metrics = [list(map(_copy, metrics)) for _ in names]
    if len(names) == 1:
        return metrics[0]
    if isinstance(model.output, Mapping):
        return dict(zip(sorted(model.output), metrics, strict=True))
    return metrics


def _copy(metric: Any) -> Any:
    is_object = isinstance(metric, keras.Metric)
    return metric.from_config(metric.get_config()) if is_object else metric


def _listed(metrics: Any, model: keras.Model) -> Any:
    """With several outputs, a list has an entry for each, and a gap must stay."""
    if isinstance(metrics, list) and len(getattr(model, "outputs", ())) > 1:
        return [[] if each is None else each for each in metrics]
    return metrics


def _without_gaps(metrics: Any) -> Any:
    """Drops the unknown metrics. A list for each output keeps its place."""
    if all(each is None for each in keras.tree.flatten(metrics)):
        return None
    if isinstance(metrics, Mapping):
        kept = {key: _without_gaps(each) for key, each in metrics.items()}
        return {key: each for key, each in kept.items() if each is not None}
    if isinstance(metrics, list):
        return [_without_gaps(x) or [] for x in metrics if x is not None]
    return metrics


def _optimizer(config: Config) -> Any:
    """A new optimizer of the file's kind if Keras has that, and else Adam."""
    stored = config.get("optimizer") or config.get("optimizer_config") or ""
    name = stored if isinstance(stored, str) else stored["class_name"]
    try:
        return keras.optimizers.get(name.rpartition(">")[2].lower())
    except (TypeError, ValueError):
        return "adam"
