"""Registers, finds and runs scorers."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from unitprune.graph.groups.structure import Group
from unitprune.methods.scoring.unit_stats import UnitStats
from unitprune.methods.statistics.cache import Statistics
from unitprune.utils.gin_references import without_gin
from unitprune.utils.registries import Registry

Scorer = Callable[[UnitStats], np.ndarray]

SCORERS = Registry[Scorer]("scorer")


def register_scorer(function: Scorer) -> Scorer:
    """Makes a scorer known by its name, in Python and (as `@name` too) in gin."""
    return SCORERS.register(function, lambda scorer: scorer)


def find_scorer(method: str | Scorer) -> Scorer:
    """The scorer with this name. A function is returned as it is."""
    return method if callable(method) else SCORERS[SCORERS.name_of(method)]


def scorer_name(scorer: Scorer) -> str:
    """What results and messages call a scorer. `@lo/mine` is "lo/mine"."""
    named = getattr(scorer, "func", scorer)
    name = getattr(named, "__name__", type(named).__name__)
    return "/".join([*without_gin(named)[0], name])


def distinct_scorers(argument: str, methods: Iterable[str | Scorer]) -> list[Scorer]:
    """Finds scorers for results that go by name, so two must not share one."""
    named: dict[str, Scorer] = {}
    found = []
    for scorer in map(find_scorer, methods):
        found.append(named.setdefault(scorer_name(scorer), scorer))
        if without_gin(found[-1]) != without_gin(scorer):
            raise ValueError(
                f"`{argument}` has two scorers named {scorer_name(scorer)!r}. Rename "
                "one."
            )
    return found


def score(scorer: Scorer, statistics: Statistics, group: Group) -> np.ndarray:
    """Runs a scorer on one group, and checks what it returns."""
    scores = scorer(UnitStats(statistics, group))
    return checked(scores, group, statistics.keep, f"Scorer {scorer_name(scorer)!r}")


def checked(scores: Any, group: Group, keep: np.ndarray, source: str) -> np.ndarray:
    """Scores as a float array. Those of masked units may be anything."""
    values = np.asarray(scores, dtype=np.float64)
    if values.shape != (group.width,):
        raise ValueError(
            f"{source} must give one number for each of the {group.width} units of "
            f"{group.name!r}, but gave shape {values.shape}."
        )
    if not np.isfinite(values[keep[group.ids]]).all():
        raise ValueError(f"{source} gave NaN or infinite scores for {group.name!r}.")
    return values
