"""A scorer of one's own. `my_sweep.gin` imports this file."""

import numpy as np

import unitprune


@unitprune.register_scorer
def weighted_variance(stats: unitprune.UnitStats) -> np.ndarray:
    """The squared output error if a unit is replaced by its mean."""
    return stats.variance * np.square(stats.outgoing).sum(axis=1)
