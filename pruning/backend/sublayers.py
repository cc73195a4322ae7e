"""The layers and variables inside any layer, whether or not it can be traced."""

from collections.abc import Iterator
from typing import Any

import keras

from unitprune.backend import keras_internals

_SETTINGS_METHODS = {"__init__", "get_config", "from_config", "__dict__", "__weakref__"}


def sublayers(layer: Any) -> list[keras.Layer]:
    """The layers that a layer or model holds directly."""
    if isinstance(layer, keras.Model):
        return layer.layers
    held = keras.tree.flatten(list(keras_internals.attributes(layer).values()))
    return list({id(x): x for x in held if isinstance(x, keras.Layer)}.values())


def walk(root: keras.Layer) -> Iterator[tuple[tuple[str, ...], keras.Layer]]:
    """The root and every layer in it, once, with the names that lead there."""
    seen, waiting = set(), [(tuple[str, ...](), root)]
    while waiting:
        path, layer = waiting.pop()
        if id(layer) not in seen:
            seen.add(id(layer))
            yield path, layer
            waiting += [((*path, x.name), x) for x in reversed(sublayers(layer))]


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """A layer's weights, without those of the layers in it."""
    inner = {id(w) for each in sublayers(layer) for w in each.weights}
    return [w for w in layer.weights if id(w) not in inner]


def states(layer: keras.Layer) -> list[keras.Variable]:
    """What the stateful recurrent layers in a layer remember. It is in no weights."""
    recurrent = (x for _, x in walk(layer) if isinstance(x, keras.layers.RNN))
    return keras.tree.flatten([x.states for x in recurrent if x.stateful and x.built])


def is_stock(thing: Any) -> bool:
    """Whether a class or function is Keras's own."""
    return str(getattr(thing, "__module__", "")).startswith("keras.")


def runs_own_code(layer: keras.Layer) -> bool:
    """Whether a layer, or one inside it, runs code that is not Keras's."""
    return any(
        isinstance(each, keras.layers.Lambda) or not is_stock(stock_class(each))
        for _, each in walk(layer)
    )


def stock_class(layer: Any) -> type:
    """A layer's class, or the stock one that it extends with nothing but settings."""
    for kind in type(layer).__mro__:
        if is_stock(kind):
            return type(layer) if kind in (keras.Layer, keras.Operation) else kind
        own = keras_internals.attributes(kind)
        methods = {name for name, x in own.items() if hasattr(x, "__get__")}
        if methods - _SETTINGS_METHODS:
            break
    return type(layer)
