"""Local refit: each consumer reads removed units from those that stay.

It is least squares on one consumer's covariance, as in He et al. 2017, "Channel
Pruning for Accelerating Very Deep Neural Networks". It needs no further data.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import scipy.linalg

from unitprune.backend.tensors import Tensor
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.structure import Keep, Structure
from unitprune.methods.repair.mean import Repair
from unitprune.methods.statistics.covariance import Covariance
from unitprune.utils import blas


def local_refit(covariances: Mapping[Node, Covariance], keep: Keep) -> Repair:
    """New kernels and shifts for the consumers that lose inputs under `keep`."""
    kernels, shifts = {}, {}
    for node, covariance in covariances.items():
        if not keep[covariance.folded.ids].all():
            with blas.threads_for(len(covariance.mean)):
                kernels[node], shifts[node] = _refit(covariance, keep)
    return Repair(kernels, shifts)


def _refit(covariance: Covariance, keep: Keep) -> tuple[np.ndarray, np.ndarray]:
    folded, stays = covariance.folded, keep[covariance.folded.ids]
    weights = folded.fold(folded.design.matrix()).copy()
    lost = weights[~stays]
    shift = covariance.mean[~stays] @ lost
    if covariance.matrix.ndim == 2:
        damped = covariance.damped(np.flatnonzero(stays))
        factor = scipy.linalg.cho_factor(damped.T, overwrite_a=True, check_finite=False)
        coupling = covariance.matrix[stays].compress(~stays, axis=1)
        if lost.shape[1] > len(lost):
            gained = scipy.linalg.cho_solve(factor, coupling).astype(lost.dtype) @ lost
        else:
            gained = scipy.linalg.cho_solve(factor, coupling @ lost)
        weights[stays] += gained
        shift -= covariance.mean[stays] @ gained
    weights[~stays] = 0
    shift = shift.reshape(folded.places, -1).sum(axis=0)
    return folded.kernel(weights), shift.astype(weights.dtype)


def run_repaired(
    structure: Structure,
    known: Mapping[int, Tensor],
    kernels: Mapping[Node, Tensor],
    shifts: Mapping[Node, Tensor],
    wanted: Sequence[int] | None = None,
) -> Sequence[Tensor]:
    """The model's outputs, or other tensors, with other kernels and shifted biases."""
    network = structure.network
    call = functools.partial(structure.call_with, kernels=kernels, shifts=shifts)
    return network.run(known, wanted or network.outputs, call)
