"""Scorers: each gives one number for each unit, and the lowest is pruned first.

The six here are those of Evci, Le Roux, Castro and Bottou, "Mean Replacement
Pruning" (2018).
"""

from collections.abc import Callable
from typing import Any

import gin
import keras
import numpy as np

from unitprune import checks
from unitprune.graph.structure import Group
from unitprune.methods.statistics import Statistics, UnitStats

Scorer = Callable[[UnitStats], np.ndarray]

_SCORERS: dict[str, Scorer] = {}


def register_scorer(function: Scorer) -> Scorer:
    """Makes a scorer known by its name, in Python and (as `@name` too) in gin."""
    name = function.__name__
    home = getattr(_SCORERS.get(name), "__module__", function.__module__)
    if home != function.__module__:
        raise ValueError(f"{home} already has a scorer {name!r}. Rename this one.")
    # A notebook cell that runs again registers its function again.
    with gin.unlock_config(), gin.config.interactive_mode():
        _SCORERS[name] = gin.configurable(function)
    return _SCORERS[name]


def find_scorer(method: str | Scorer) -> Scorer:
    """The scorer with this name. A function is returned as it is."""
    if callable(method):
        return method
    if not isinstance(method, str) or method not in _SCORERS:
        raise ValueError(checks.unknown("scorer", method, _SCORERS))
    return _SCORERS[method]


def scorer_name(scorer: Scorer) -> str:
    """What results and messages call a scorer."""
    named = getattr(scorer, "func", scorer)
    return getattr(named, "__name__", type(named).__name__)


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


def norm_score(kernel: Any, order: float = 2) -> np.ndarray:
    """The mean of |w|^order over each unit's weights in `kernel` [..., units]."""
    values = np.abs(keras.ops.convert_to_numpy(kernel)) ** order
    return values.reshape(-1, values.shape[-1]).mean(axis=0, dtype=np.float64)


def random_score(kernel: Any, rng: np.random.Generator | None = None) -> np.ndarray:
    """A fresh uniform number in [0, 1) for each unit of `kernel` [..., units].

    Without `rng`, it draws from the state that `keras.utils.set_random_seed` sets.
    """
    return (rng or np.random).random(np.shape(kernel)[-1])


@register_scorer
def norm(stats: UnitStats) -> np.ndarray:
    """The mean squared incoming weight, summed over the producers."""
    return np.sum([norm_score(kernel) for kernel in stats.kernels], axis=0)


@register_scorer
def abs_mrs(stats: UnitStats) -> np.ndarray:
    """The mean size of an example's loss change, if a unit is held at its mean."""
    return stats.taylor.abs_mrs


@register_scorer
def abs_rs(stats: UnitStats) -> np.ndarray:
    """The mean size of an example's loss change, if a unit is held at zero."""
    return stats.taylor.abs_rs


@register_scorer
def mrs(stats: UnitStats) -> np.ndarray:
    """The change in the mean loss, if a unit is held at its mean."""
    return stats.taylor.mrs


@register_scorer
def rs(stats: UnitStats) -> np.ndarray:
    """The change in the mean loss, if a unit is held at zero."""
    return stats.taylor.rs


@register_scorer
def rand(stats: UnitStats) -> np.ndarray:
    """A seeded random number: the baseline."""
    return random_score(stats.live, stats.rng)
