"""Connects layers as the config of a Keras 2 Functional model says."""

import collections
from collections.abc import Iterator
from typing import Any

import keras

from unitprune.models.keras2.masks import Masks

Config = dict[str, Any]

MODELS = ("Sequential", "Functional", "Model")
# Keras 2 lists their initial states among their inputs.
_WITH_STATE = (keras.layers.RNN, keras.layers.Bidirectional)


class Graph:
    """Calls a Functional model's layers. A tensor is `[layer, call, output]`."""

    def __init__(self, config: Config) -> None:
        self.outputs: dict[str, list[list[Any]]] = collections.defaultdict(list)
        self.waiting: dict[str, tuple[Any, list[Any]]] = {}
        # Keras 2 counts some nested models' calls from 1, and others' from 0.
        calls = [entry["inbound_nodes"] for entry in config["layers"]]
        self._first_call: dict[str, int] = {}
        for name, call, *_ in _tensors([calls, config["output_layers"]]):
            self._first_call[name] = min(call, self._first_call.get(name, call))
        for entry in config["layers"]:
            if entry["class_name"] not in MODELS:
                self._first_call[entry["name"]] = 0

    def connect(self, masks: Masks) -> None:
        """Makes each call once its inputs exist. Shared layers take several rounds."""
        while any(calls for _, calls in self.waiting.values()):
            made = 0
            for name, (layer, calls) in self.waiting.items():
                while calls and all(map(self._exists, _tensors(calls[0]))):
                    result = self._call(layer, calls.pop(0), masks)
                    self.outputs[name].append(keras.tree.flatten(result))
                    made += 1
            if not made:
                raise ValueError("Its graph has a loop, or names a missing layer.")

    def resolve(self, item: Any) -> Any:
        """A part of the config, with tensors and constants in place of their marks."""
        if _is_tensor(item):
            name, call, output = item[:3]
            if name == "_CONSTANT_VALUE":
                return output
            return self.outputs[name][call - self._first_call.get(name, 0)][output]
        if isinstance(item, dict):
            return {key: self.resolve(x) for key, x in item.items()}
        return [self.resolve(x) for x in item] if isinstance(item, list) else item

    def _exists(self, tensor: list[Any]) -> bool:
        name, call = tensor[:2]
        made = len(self.outputs[name])
        return name == "_CONSTANT_VALUE" or call - self._first_call[name] < made

    def _call(self, layer: Any, call: Any, masks: Masks) -> Any:
        # Each tensor of the first argument repeats the other arguments.
        first = next(_tensors(call))
        arguments = self.resolve(first[3]) if len(first) > 3 else {}
        x = self.resolve(call)
        if isinstance(layer, _WITH_STATE) and len(x) > 1:
            x, arguments["initial_state"] = x[:1], x[1:]
        if isinstance(layer, keras.Layer):
            x = unwrapped(x)
        return masks.call(layer, x, **arguments)


def _is_tensor(item: Any) -> bool:
    return (
        isinstance(item, list)
        and len(item) in (3, 4)
        and isinstance(item[0], str)
        and isinstance(item[1], int)
    )


def _tensors(item: Any) -> Iterator[list[Any]]:
    if _is_tensor(item):
        yield item
        yield from _tensors(item[3:])
    elif isinstance(item, dict | list):
        for each in item.values() if isinstance(item, dict) else item:
            yield from _tensors(each)


def unwrapped(x: Any) -> Any:
    """The only item of a list, or else `x`."""
    return x[0] if isinstance(x, list) and len(x) == 1 else x
