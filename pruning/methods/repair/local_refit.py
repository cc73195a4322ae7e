"""Local refit: each consumer reads removed units from those that stay.

It is least squares on one consumer's covariance, as in He et al. 2017, "Channel
Pruning for Accelerating Very Deep Neural Networks". It needs no further data.
"""

import numpy as np
import scipy.linalg

from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.structure import Structure
from unitprune.graph.surgery.edits import Edits
from unitprune.methods.repair import registry
from unitprune.methods.repair.registry import Consumer, Repair
from unitprune.methods.statistics.cache import Statistics
from unitprune.methods.statistics.design_matrix import DesignMatrix, FoldedMatrix


def refit(consumer: Consumer) -> tuple[np.ndarray, np.ndarray]:
    """Reads a least-squares prediction of the removed inputs from the others."""
    weights, kept, statistics = consumer.weights, consumer.kept, consumer.statistics
    lost = weights[~kept]
    shift = consumer.mean[~kept] @ lost
    if statistics.matrix.ndim == 2:
        damped = statistics.damped(np.flatnonzero(kept))
        factor = scipy.linalg.cho_factor(damped.T, overwrite_a=True, check_finite=False)
        coupling = statistics.matrix[kept].compress(~kept, axis=1)
        # The order of the products is the cheaper one.
        if lost.shape[1] > len(lost):
            gained = scipy.linalg.cho_solve(factor, coupling).astype(lost.dtype) @ lost
        else:
            gained = scipy.linalg.cho_solve(factor, coupling @ lost)
        weights[kept] += gained
        shift -= consumer.mean[kept] @ gained
    return weights, shift


registry.REPAIRS["refit"] = registry.by_consumer(refit, refits_layers=True)


def prefit(statistics: Statistics, edits: Edits) -> Repair:
    """The local refit of layers that are split, or that the layer-wise one misses."""
    structure = statistics.structure
    consumers = registry.consumers_of(
        statistics, edits.keep, lambda x: x in edits.ranks or needs_prefit(structure, x)
    )
    return registry.repair_consumers(refit, consumers)


def needs_prefit(structure: Structure, node: Node) -> bool:
    """Whether the layer-wise refit skips a consumer, or has too few rows for it."""
    return (
        structure.network.is_shared(node)
        or structure.linear(node).fit != "any"
        or FoldedMatrix(DesignMatrix(structure, node)).places > 1
    )
