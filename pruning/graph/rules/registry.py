"""Finds the rule of a layer or operation."""

from collections.abc import Callable
from typing import Any

import keras

from unitprune.graph.flow import Flow

Rule = Callable[[Any, Flow], None]

_RULES: dict[type | str, Rule] = {}


def rule(*kinds: type | str) -> Callable[[Rule], Rule]:
    """Registers a rule for exactly these classes, and not for their subclasses.

    The classes behind `keras.ops` are private, and are given as "ops.Add".
    """

    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def find_rule(op: Any) -> Rule | None:
    """The rule of a layer or operation, if it has one."""
    kind = type(op)
    if not isinstance(op, keras.Layer) and kind.__module__.startswith("keras."):
        return _RULES.get(f"ops.{kind.__name__}")
    return _RULES.get(kind)
