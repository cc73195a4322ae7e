"""Arithmetic on axes and shapes that several rules need."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import keras

from unitprune.graph.groups.flow import Ids, Live


def axes_of(axis: Any, rank: int) -> list[int]:
    """One axis, several or None (all) as a list with no negative numbers."""
    axes = range(rank) if axis is None else keras.tree.flatten(axis)
    return [each % rank for each in axes]


def replaced(values: Iterable[Any], index: int, value: Any) -> tuple[Any, ...]:
    """A copy of a shape with one entry changed."""
    changed = list(values)
    changed[index] = value
    return tuple(changed)


def without(values: Iterable[Any], index: int) -> tuple[Any, ...]:
    """A copy of a shape with one entry left out."""
    rest = list(values)
    del rest[index]
    return tuple(rest)


def kept_count(live: Live, ids: Ids) -> int:
    """How many of some units stay."""
    return int(live(ids).sum())


def einsum_terms(equation: str, ranks: Sequence[int]) -> list[str]:
    """An einsum's operands and result, with one digit for each axis of a `...`."""
    terms = re.split(",|->", equation.replace(" ", ""))
    found = []
    for term, rank in zip(terms, ranks, strict=True):
        count = rank - len(term.replace("...", ""))
        # They count down, since axes broadcast from the last.
        found.append(term.replace("...", "".join(map(str, reversed(range(count))))))
    return found
