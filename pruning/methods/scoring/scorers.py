"""Scorers: each gives one number for each unit, and the lowest is pruned first.

The first six are those of Evci, Le Roux, Castro and Bottou 2018, "Mean Replacement
Pruning".
"""

from typing import Any

import keras
import numpy as np
import scipy.spatial

from unitprune.methods.scoring.registry import register_scorer
from unitprune.methods.scoring.unit_stats import UnitStats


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


@register_scorer
def reconstruction(stats: UnitStats) -> np.ndarray:
    """The error left after a refit, once a unit and all cheaper ones have gone.

    Hassibi and Stork 1993, "Second Order Derivatives for Network Pruning: Optimal
    Brain Surgeon", for whole units.
    """
    curve = stats.curve
    # Equal errors, as of dead units, must not undo the order.
    rising = curve.errors[1:] * (1 + 1e-12 * np.arange(stats.width))
    return (rising + 1e-300 * np.arange(stats.width))[np.argsort(curve.order)]


@register_scorer
def group_magnitude(stats: UnitStats) -> np.ndarray:
    """The sum of the squares of all weights that go with a unit.

    Fang et al. 2023, "DepGraph: Towards Any Structural Pruning".
    """
    parts = [
        *(kernel.T for kernel in stats.kernels),
        *stats.norm_scales,
        stats.outgoing,
    ]
    return np.sum([np.square(part).sum(axis=1) for part in parts], axis=0)


@register_scorer
def bn_scale(stats: UnitStats) -> np.ndarray:
    """The mean size of a unit's batch-norm scales.

    Liu et al. 2017, "Learning Efficient Convolutional Networks through Network
    Slimming".
    """
    if not (scales := stats.norm_scales):
        raise ValueError(
            f"`bn_scale` needs a batch norm with a scale after {stats.name!r}. Exclude "
            "that layer, or use another scorer."
        )
    return np.abs(np.concatenate(scales, axis=1)).mean(axis=1)


@register_scorer
def fpgm(stats: UnitStats) -> np.ndarray:
    """The summed distance from a unit's incoming weights to the other units'.

    He et al. 2019, "Filter Pruning via Geometric Median for Deep Convolutional
    Neural Networks Acceleration".
    """
    filters = np.concatenate(stats.kernels).T
    return scipy.spatial.distance.cdist(filters, filters[stats.live]).sum(axis=1)


@register_scorer
def lamp(stats: UnitStats) -> np.ndarray:
    """A unit's squared weights, as a share of those of all units at least as large.

    Lee et al. 2021, "Layer-adaptive Sparsity for the Magnitude-based Pruning".
    """
    sizes = group_magnitude(stats).astype(np.float64)
    falling = np.argsort(-sizes, kind="stable")
    return sizes / (np.cumsum(sizes[falling])[np.argsort(falling)] + 1e-300)


@register_scorer
def variance(stats: UnitStats) -> np.ndarray:
    """The variance of a unit's activation.

    Polyak and Wolf 2015, "Channel-level Acceleration of Deep Face Representations",
    who take it of a channel's contribution to the next layer.
    """
    return stats.variance


@register_scorer
def gate_gradient(stats: UnitStats) -> np.ndarray:
    """The mean squared gradient of an example's loss at a gate on the unit.

    Molchanov et al. 2019, "Importance Estimation for Neural Network Pruning". The
    gate lies after the batch norm, if there is one, and before the nonlinearity.
    """
    return stats.gate_gradients


@register_scorer
def apoz(stats: UnitStats) -> np.ndarray:
    """The share of a unit's activations that are positive: after a ReLU, 1 - APoZ.

    Hu et al. 2016, "Network Trimming", which prunes by the average percentage of zeros.
    """
    positive, count = np.zeros(stats.width), 0
    for activations in stats.activations():
        rows = activations.reshape(-1, stats.width)
        positive += np.count_nonzero(rows > 0, axis=0)
        count += len(rows)
    return positive / count


@register_scorer
def oracle(stats: UnitStats) -> np.ndarray:
    """The size of the measured change in the loss, if only this unit is removed.

    Molchanov et al. 2017, "Pruning Convolutional Neural Networks for Resource
    Efficient Inference". It runs the model once for each unit.
    """
    return np.abs(stats.loss_changes)
