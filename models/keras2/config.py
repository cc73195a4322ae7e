"""Builds a Keras 3 model from the config that Keras 2 stored. No code in it is run."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import keras

from unitprune.models.keras2 import ops
from unitprune.models.keras2.graph import MODELS, Config, Graph, unwrapped
from unitprune.models.keras2.masks import Masks

_KERNEL = ("kernel_initializer", "kernel_regularizer", "kernel_constraint")
_RECURRENT = ("RNN", "SimpleRNN", "GRU", "LSTM", *(f"ConvLSTM{n}D" for n in "123"))
# Settings that Keras 2 wrote, that had no effect, and that Keras 3 refuses.
_UNUSED = {
    **{f"DepthwiseConv{rank}D": ("groups", *_KERNEL) for rank in "12"},
    **{f"SeparableConv{rank}D": ("groups", *_KERNEL) for rank in "12"},
    **{f"Conv{rank}DTranspose": ("groups",) for rank in "123"},
    **dict.fromkeys(_RECURRENT, ("time_major",)),
    "Embedding": ("input_length",),
    "MultiHeadAttention": (
        "query_shape",
        "key_shape",
        "value_shape",
        "softmax_robust_masking",
    ),
    "Softmax": ("robust_masking",),
    **dict.fromkeys(
        (f"SpatialDropout{rank}D" for rank in "123"), ("trainable", "noise_shape")
    ),
    "Discretization": ("trainable",),
}
_RENAMED = {"LeakyReLU": {"alpha": "negative_slope"}}
_LOOKUPS = ("StringLookup", "IntegerLookup", "TextVectorization")


def parse(text: str | bytes) -> Any:
    """Reads the JSON of a Keras 2 file, which marks what JSON has no form for."""

    def restore(item: Config) -> Any:
        kind = item.get("class_name")
        if kind in ("__tuple__", "TensorShape"):
            return item["items"] if "items" in item else item["config"]["value"]
        if kind in ("__tensor__", "__numpy__"):
            return item["config"]["value"]
        if kind == "__slice__":
            return item["config"]
        return Ellipsis if kind == "__ellipsis__" else item

    return json.loads(text, object_hook=restore)


def drop_unused(item: Config) -> Config:
    """Takes out of a layer's entry the settings that Keras 3 no longer knows."""
    for key in _UNUSED.get(str(item.get("class_name")), ()):
        if item["config"].pop(key, None) and key == "time_major":
            raise ValueError(f"Keras 3 has no {item['class_name']} with `time_major`.")
    return item


def registered() -> dict[str, Any]:
    """The user's registered objects, also by the bare names that old files use."""
    known = keras.saving.get_custom_objects()
    return {**{name.rpartition(">")[2]: x for name, x in known.items()}, **known}


class Builder:
    """Builds a model, and keeps the order in which Keras 2 stored its layers."""

    def __init__(self) -> None:
        self._layers: dict[int, list[keras.Layer]] = {}

    def layers(self, model: keras.Layer) -> list[keras.Layer]:
        """A model's layers in the file's order. Any other layer has none."""
        return self._layers.get(id(model), [])

    def leaves(self, layer: keras.Layer) -> Iterator[keras.Layer]:
        """The layers in and below a model that are no models, in the file's order."""
        if isinstance(layer, keras.layers.TimeDistributed):
            layer = layer.layer
        if id(layer) not in self._layers:
            yield layer
        for each in self.layers(layer):
            yield from self.leaves(each)

    def model(self, entry: Config) -> keras.Model:
        """The model of a file's top entry, built, with random weights."""
        if entry["class_name"] not in MODELS:
            raise ValueError(
                f"It is a subclassed model, {entry['class_name']}, whose code is not "
                "in the file."
            )
        model = self._layer(entry)
        if not model.built:
            raise ValueError("The model was saved without an input shape.")
        return model

    def _layer(self, entry: Config) -> Any:
        kind = entry.get("registered_name") or entry["class_name"]
        kind = kind if kind in registered() else entry["class_name"]
        if kind == "Sequential":
            return self._sequential(entry)
        if kind in MODELS:
            return self._functional(entry["config"])
        if kind in ops.LAYERS:
            return ops.operation(entry["config"])
        config = _translated(entry)
        if kind in registered():
            with keras.saving.custom_object_scope(registered()):
                return registered()[kind].from_config(config)
        stock: Any = getattr(keras.layers, kind, None)
        if not hasattr(stock, "from_config"):
            raise ValueError(
                f"Layer {config.get('name')!r} is a {kind}, which Keras 3 does not "
                "have. If it is your own, register it in a module, and give that as "
                "--import."
            )
        _require_same_in_keras_3(kind, config)
        inner = {
            key: list(map(self._layer, value)) if key == "cells" else self._layer(value)
            for key in ("layer", "backward_layer", "cell", "cells")
            if (value := entry["config"].get(key))
        }
        if inner:
            return stock(**{**config, **inner})
        with keras.saving.custom_object_scope(registered()):
            return stock.from_config(config)

    def _sequential(self, entry: Config) -> keras.Model:
        config = entry["config"]
        if isinstance(config, list):  # Up to Keras 2.2.2.
            config = {"layers": config}
        entries = [x for x in config["layers"] if x["class_name"] != "InputLayer"]
        layers = [self._layer(each) for each in entries]
        first = _first_input(entry)
        inputs, masks = [_input(first)] if first else [], Masks(layers)
        if inputs and masks.needed:  # A Sequential has no place for arguments.
            _reserve(layer.name for layer in layers)
            (x,) = inputs
            for layer in layers:
                x = masks.call(layer, x)
            model = keras.Model(inputs[0], x, name=config.get("name"))
        else:
            model = keras.Sequential([*inputs, *layers], name=config.get("name"))
        self._layers[id(model)] = layers
        return model

    def _functional(self, config: Config) -> keras.Model:
        graph = Graph(config)
        _reserve(entry["name"] for entry in config["layers"])
        layers = []
        for entry in config["layers"]:
            if entry["class_name"] == "InputLayer":
                graph.outputs[entry["name"]].append([_input(entry["config"])])
                continue
            layers.append(self._layer(entry))
            graph.waiting[entry["name"]] = (layers[-1], list(entry["inbound_nodes"]))
        graph.connect(Masks(layers))
        ends = (graph.resolve(config[key]) for key in ("input_layers", "output_layers"))
        model = keras.Model(*map(unwrapped, ends), name=config.get("name"))
        self._layers[id(model)] = [x for x in layers if isinstance(x, keras.Layer)]
        return model


def _reserve(names: Iterable[str]) -> None:
    """Keeps Keras from naming an operation, such as `add_1`, like a stored layer."""
    for name in names:
        stem, number = re.findall(r"(?s)^(.*?)(?:_(\d{1,4}))?$", name)[0]
        last_taken = int(number or 0)
        while hasattr(keras.ops, stem) and keras.backend.get_uid(stem) <= last_taken:
            pass  # Each call advances Keras's counter.


def keras_3_name(name: str) -> str:
    """Keras 3 allows no slash in a name. Keras 2's DenseNet has `conv1/conv`."""
    return name.replace("/", "_")


def _first_input(entry: Config) -> Config | None:
    """The config that gives a Sequential's input, which a nested model may hold."""
    config = entry["config"]
    if isinstance(config, list):
        return _first_input(config[0])
    if shape := config.get("batch_input_shape") or config.get("batch_shape"):
        name = config.get("name") if entry["class_name"] == "InputLayer" else None
        return {"batch_shape": shape, "dtype": config.get("dtype"), "name": name}
    if entry["class_name"] not in MODELS:
        return None
    build_config = entry.get("build_config", {})
    shape = config.get("build_input_shape") or build_config.get("input_shape")
    built = {"batch_shape": shape} if shape else None
    return _first_input(config["layers"][0]) or built


def _input(config: Config) -> keras.KerasTensor:
    return keras.Input(
        batch_shape=config.get("batch_input_shape") or config["batch_shape"],
        dtype=config.get("dtype") and _policy(config["dtype"]).compute_dtype,
        name=config.get("name"),
    )


def _policy(dtype: Any) -> keras.DTypePolicy:
    name = dtype["config"]["name"] if isinstance(dtype, dict) else dtype
    return keras.DTypePolicy(name)


def _translated(entry: Config) -> Config:
    """A layer's settings, as Keras 3 takes them."""
    entry = drop_unused({**entry, "config": dict(entry["config"])})
    config = _plain(entry["config"])
    config.pop("batch_input_shape", None)
    config.pop("rng_type", None)
    if config.get("name"):
        config["name"] = keras_3_name(config["name"])
    if config.get("dtype"):
        config["dtype"] = _policy(config["dtype"]).name
    for old, new in _RENAMED.get(entry["class_name"], {}).items():
        if old in config:
            config[new] = config.pop(old)
    if entry["class_name"] == "BatchNormalization" and "axis" in config:
        config["axis"] = unwrapped(config["axis"])
    if hasattr(keras.layers, entry["class_name"]):
        # The file has the weights, and many initializers' settings have changed.
        return {k: x for k, x in config.items() if not k.endswith("_initializer")}
    return config


def _plain(item: Any) -> Any:
    """Without Keras 2's module paths, so that Keras 3 finds objects by their names."""
    if isinstance(item, list):
        return list(map(_plain, item))
    if not isinstance(item, dict):
        return item
    if item.get("class_name") == "function":
        return item["config"]
    keys = ("class_name", "config") if {"class_name", "config"} <= set(item) else item
    return {key: _plain(item[key]) for key in keys}


def _require_same_in_keras_3(kind: str, config: Config) -> None:
    """Refuses a layer that Keras 3 would load, and then compute differently."""
    layer = f"Layer {config.get('name')!r}"
    if kind == "Lambda":
        raise ValueError(
            f"{layer} is a Lambda. Reading a model never runs code from it, so there "
            "may be no Python lambdas."
        )
    if "hard_sigmoid" in (config.get("activation"), config.get("recurrent_activation")):
        raise ValueError(
            f"{layer} uses hard_sigmoid, which was clip(0.2 * x + 0.5, 0, 1) and has "
            "another slope in Keras 3. Register the old one as a function of your own."
        )
    if kind in _LOOKUPS and not config.get("vocabulary"):
        raise ValueError(f"{layer} has its vocabulary in a form that Keras 3 lacks.")
