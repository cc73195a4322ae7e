"""How well a scorer ranks units as the oracle does."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unitprune.methods.scoring import registry, scorers
from unitprune.methods.statistics.cache import Statistics


class Correlation(NamedTuple):
    """Spearman's rank correlation of a scorer with the oracle.

    Scores that are all equal rank nothing, and count as 0.

    Attributes:
        within_layers: The mean of each layer's own correlation.
        overall: Over the units of all layers together.
    """

    within_layers: float
    overall: float


def with_oracle(scorer: registry.Scorer, statistics: Statistics) -> Correlation:
    """Compares the scores of all live units in the statistics' groups."""
    ours, oracle = (
        [
            registry.score(method, statistics, group)[statistics.keep[group.ids]]
            for group in statistics.groups
        ]
        for method in (scorer, scorers.oracle)
    )
    by_layer = [
        _spearman(x, y) for x, y in zip(ours, oracle, strict=True) if len(x) > 1
    ]
    overall = _spearman(np.concatenate(ours), np.concatenate(oracle))
    return Correlation(float(np.mean(by_layer or [0])), overall)


def _spearman(first: Sequence[float] | np.ndarray, second: np.ndarray) -> float:
    import scipy.stats  # Slow to import.

    if not (np.ptp(first) and np.ptp(second)):
        return 0.0
    return float(scipy.stats.spearmanr(first, second).statistic)
