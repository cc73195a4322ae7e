"""Finds the rule of a layer or operation."""

from collections.abc import Callable
from typing import Any

import keras

from unitprune.backend import sublayers
from unitprune.graph.groups.flow import Flow
from unitprune.graph.tracing import subclasses
from unitprune.utils import registries

Rule = Callable[[Any, Flow], None]
_RULES: dict[type | str, Rule] = {}


def rule(*kinds: type | str) -> Callable[[Rule], Rule]:
    """Registers a function `(layer, flow)` as the rule of some layer classes.

    It does not hold for their subclasses. Keras's private classes are given by
    name: "ops.Add", or "layers.LayerScale" for those of `keras.applications`.
    """
    for kind in kinds or [None]:
        if not isinstance(kind, type | str):
            raise ValueError(
                f"Write `@unitprune.rule(MyLayer)`, with a class. Got {kind!r}."
            )

    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(kinds, function))
        registries.MODULES.add(function.__module__)
        subclasses.LEAF_CLASSES.update(x for x in kinds if isinstance(x, type))
        return function

    return register


def find_rule(op: Any) -> Rule | None:
    """The rule of a layer or operation, if it has one."""
    kind = type(op) if type(op) in _RULES else sublayers.stock_class(op)
    if kind in _RULES or not sublayers.is_stock(kind):
        return _RULES.get(kind)
    return _RULES.get(
        f"{'layers' if isinstance(op, keras.Layer) else 'ops'}.{kind.__name__}"
    )


def ops(names: str) -> list[str]:
    """The keys of some `keras.ops`, from their classes' names with spaces between."""
    return [f"ops.{name}" for name in names.split()]


def layers(names: str) -> list[type]:
    """Classes of `keras.layers` that this Keras has. `#` stands for 1, 2 and 3."""
    expanded = (name.replace("#", rank) for name in names.split() for rank in "123")
    return [
        getattr(keras.layers, x)
        for x in dict.fromkeys(expanded)
        if hasattr(keras.layers, x)
    ]
