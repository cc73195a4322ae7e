"""A recipe's variables, and the arithmetic in its `eval(...)` values."""

import ast
import copy
import math
import operator
import re
from collections.abc import Mapping
from typing import Any

import simpleeval

from unitprune.recipes.format import document
from unitprune.recipes.format.document import LocatedDict, RecipeError
from unitprune.utils import checks

_EVAL = re.compile(r"\s*eval\s*\((.*)\)\s*", re.DOTALL | re.IGNORECASE)
_MAX_CHARACTERS, _MAX_CHAIN = 1000, 64
_ALLOWED = "numbers, variables, + - * / // % ** and abs, float, int, min, max, round"
_SYNTAX = (ast.Expr, ast.BinOp, ast.UnaryOp, ast.Call, ast.Name, ast.Constant)


def _power(base: float, exponent: float) -> float:
    result = math.pow(base, exponent)  # It overflows at once, where `**` would go on.
    whole = isinstance(base, int) and isinstance(exponent, int) and exponent >= 0
    return base**exponent if whole else result


def _round(number: float, digits: int | None = None) -> float:
    return round(number, None if digits is None else max(-400, min(digits, 400)))


_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
}
_FUNCTIONS = {
    "abs": abs,
    "float": float,
    "int": int,
    "min": min,
    "max": max,
    "round": _round,
}


class Variables:
    """The variables of a recipe or a stage, each worked out when it is first used.

    Args:
        mapping: Holds them.
        outer: For a stage, the recipe's variables.
    """

    def __init__(self, mapping: LocatedDict, outer: "Variables | None" = None) -> None:
        self._mapping, self._outer = mapping, outer
        self._values: dict[str, Any] = {}
        self._resolving: list[str] = []
        self._values_written = 0

    def get(self, name: str, place: str) -> Any:
        """A variable's value. `place` is where it is used."""
        # A stage's `epochs: eval(epochs / 2)` means the recipe's.
        is_own = name in self._mapping and name not in self._resolving[-1:]
        if self._outer and not is_own and name in self._outer._mapping:
            return self._outer.get(name, place)
        if name not in self._mapping:
            known = [*self._mapping, *(self._outer._mapping if self._outer else ())]
            names = (str(k) for k in known if not document.lists_modifiers(k))
            raise RecipeError(f"{place}: {checks.unknown('variable', name, names)}")
        if name in self._resolving:
            cycle = " -> ".join([*self._resolving[self._resolving.index(name) :], name])
            raise RecipeError(f"{place}: the variables form a cycle: {cycle}.")
        if len(self._resolving) > _MAX_CHAIN:
            raise RecipeError(
                f"{place}: a chain of variables passes the limit of {_MAX_CHAIN}."
            )
        if name not in self._values:
            self._resolving.append(name)
            value = self._mapping[name]
            self._values[name] = self.resolve(value, self._mapping.place(name))
            self._resolving.pop()
        return self._values[name]

    def resolve(self, value: Any, place: str) -> Any:
        """A copy of a value with every `eval(...)` in it worked out."""
        if isinstance(value, list):
            return [self.resolve(each, place) for each in value]
        if isinstance(value, dict):
            result = copy.copy(value)
            result.clear()
            for key, each in value.items():
                at = value.place(key) if isinstance(value, LocatedDict) else place
                result[self._key(key, at, result)] = self.resolve(each, at)
            return result
        found = _EVAL.fullmatch(value) if isinstance(value, str) else None
        return self._evaluate(found[1].strip(), place) if found else value

    def _key(self, key: Any, place: str, taken: Mapping[Any, Any]) -> Any:
        result = self.resolve(key, place)
        if isinstance(result, dict | list) or result in taken:
            raise RecipeError(f"{place}: the key {key} is repeated, or is no number.")
        return result

    def _evaluate(self, text: str, place: str) -> Any:
        if text.isidentifier():
            value = self.get(text, place)
            self._values_written += document.value_count(value)
            if self._values_written > document.MAX_VALUES:
                raise RecipeError(
                    f"{place}: with its variables written out, the recipe passes the "
                    f"limit of {document.MAX_VALUES:,} values."
                )
            return value
        try:
            return self._calculate(text, place)
        except RecipeError:
            raise
        except (OverflowError, MemoryError, RecursionError):
            problem = "it is too large"
        except ZeroDivisionError:
            problem = "it divides by zero"
        except (simpleeval.InvalidExpression, SyntaxError, TypeError, ValueError):
            problem = f"it must be made of {_ALLOWED}"
        raise RecipeError(f"{place}: cannot work out eval({text[:80]}): {problem}.")

    def _calculate(self, text: str, place: str) -> float:
        def number(node: ast.Name) -> float:
            value = document.number_if_any(self.get(node.id, place))
            if not checks.is_number(value):
                raise RecipeError(
                    f"{place}: `{node.id}` is used as a number, but is {value!r:.80}."
                )
            return value

        def constant(node: ast.Constant) -> Any:
            if not checks.is_number(node.value):
                raise TypeError
            return node.value

        if len(text) > _MAX_CHARACTERS:
            raise OverflowError
        evaluator = simpleeval.SimpleEval(_OPERATORS, _FUNCTIONS, {})
        evaluator.nodes = {k: v for k, v in evaluator.nodes.items() if k in _SYNTAX}
        evaluator.nodes.update({ast.Name: number, ast.Constant: constant})
        tree = ast.parse(" ".join(text.split()), mode="eval")
        result = evaluator.eval(text, ast.Expr(tree.body))
        if not math.isfinite(result):
            raise OverflowError
        return result
