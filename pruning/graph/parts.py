"""The layers and variables inside any layer, whether or not it can be traced."""

from collections.abc import Iterator
from typing import Any

import keras


def sublayers(layer: Any) -> list[keras.Layer]:
    """The layers that a layer or model holds directly."""
    if isinstance(layer, keras.Model):
        return layer.layers
    held = keras.tree.flatten(list(vars(layer).values()))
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
