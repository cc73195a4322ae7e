"""The best factors of a layer's kernel at each rank, for the data that it reads.

An error E in the kernel costs tr(Eᵀ Σ E G), where Σ is the covariance of its inputs
and G that of the gradients at its output. If Σ is taken as a Kronecker product over
the two layers' windows, the best factors are an SVD in whitened coordinates.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.structure import Keep
from unitprune.graph.surgery.splits import Factors, Split
from unitprune.methods.statistics.cache import Statistics
from unitprune.methods.statistics.covariance import Covariance, ridge_scale
from unitprune.utils import blas

# Shares of the mean variance that are added, against directions that the sample missed.
_INPUT_DAMPING, _WINDOW_DAMPING = 0.02, 0.01


class Spectrum(NamedTuple):
    """A kernel's components, the most important first.

    Attributes:
        factors: All of them.
        errors: The error that is left at each rank, from 0.
    """

    factors: Factors
    errors: np.ndarray


def spectrum(
    statistics: Statistics, node: Node, kernel: np.ndarray, keep: Keep, centred: bool
) -> Spectrum:
    """Factors the kept part of a kernel.

    Args:
        statistics: They must have the node's.
        node: The product.
        kernel: Its kernel, or a repaired one.
        keep: The units that stay.
        centred: Whether a bias can take the mean of what is lost.
    """
    split = Split(statistics.structure, node)
    rows, columns = split.kept(keep)
    matrix = split.matrix(kernel)[np.ix_(rows, columns)].astype(np.float32)
    outputs = keep[statistics.structure.linear(node).outputs]
    with blas.threads_for(max(matrix.shape)):
        root, window_root = _roots(split, statistics.covariances[node], rows, centred)
        whitened = root[:, None] * matrix if root.ndim == 1 else root.T @ matrix
        weighted = _weighted(
            whitened, window_root, statistics.sensitivities[node], outputs
        )
        squares, basis = _left_singular(weighted, min(matrix.shape))
        if root.ndim == 1:
            first = basis / root[:, None]
        else:
            first = scipy.linalg.solve_triangular(root, basis, lower=True, trans="T")
        factors = _balanced(Factors(first, basis.T @ whitened))
    errors = np.append(np.cumsum(squares[::-1])[::-1], 0)
    return Spectrum(split.widened(factors, keep), errors)


def mean_shift(covariance: Covariance, lost: np.ndarray) -> np.ndarray:
    """The mean output of a part of a kernel, [outputs]."""
    folded = covariance.folded
    total = covariance.mean @ folded.fold(folded.design_matrix.matrix(lost))
    return total.reshape(folded.places, -1).sum(axis=0).astype(lost.dtype)


def _roots(
    split: Split, covariance: Covariance, rows: np.ndarray, centred: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Square roots of the two Kronecker factors. A diagonal one is a vector."""
    mean = covariance.mean.astype(np.float32) * (not centred)
    if covariance.matrix.ndim == 1 or covariance.folded.places > 1:
        variance = covariance.folded.unfold(covariance.variance + np.square(mean))
        variance = split.by_windows(variance).mean(axis=1)[rows]
        return np.sqrt(ridge_scale(variance), dtype="f"), np.eye(
            split.second_size, dtype="f"
        )
    places = split.by_windows(np.arange(len(mean)))[rows]
    inputs = (
        sum(
            covariance.matrix[np.ix_(each, each)] + np.outer(mean[each], mean[each])
            for each in places.T
        )
        / split.second_size
    )
    pairs = places[:, :, None], places[:, None, :]
    window = (covariance.matrix[pairs] + mean[pairs[0]] * mean[pairs[1]]).sum(axis=0)
    window /= window.diagonal().mean() or 1
    inputs = inputs + _INPUT_DAMPING * np.diag(ridge_scale(np.diagonal(inputs)))
    window += _WINDOW_DAMPING * np.eye(len(window), dtype=window.dtype)
    first, second = (np.linalg.cholesky(x.astype(np.float64)) for x in (inputs, window))
    return first.astype(np.float32), second.astype(np.float32)


def _weighted(
    whitened: np.ndarray, window_root: np.ndarray, root: np.ndarray, kept: np.ndarray
) -> np.ndarray:
    """The matrix with its columns weighted by how much their errors matter."""
    by_place = whitened.reshape(len(whitened), len(window_root), -1)
    mixed = np.matmul(window_root.T, by_place).reshape(-1, by_place.shape[-1])
    weighted = mixed * root[kept] if root.ndim == 1 else mixed @ root[kept]
    return weighted.reshape(len(whitened), -1)


def _left_singular(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The largest squared singular values, and their left vectors."""
    scale = float(np.abs(matrix).max()) or 1
    matrix = matrix / scale
    if len(matrix) > matrix.shape[1]:
        vectors, values, _ = scipy.linalg.svd(matrix, False, check_finite=False)
        squares = np.square(values, dtype=np.float64)
    else:  # The Gram matrix of the short side is several times as fast.
        squares, vectors = scipy.linalg.eigh(matrix @ matrix.T, driver="evd")
        squares, vectors = np.maximum(squares[::-1], 0, dtype=float), vectors[:, ::-1]
    return squares[:count] * scale**2, vectors[:, :count]


def _balanced(factors: Factors) -> Factors:
    """Gives both factors weights of one size, so that fine-tuning moves them alike.

    One scale serves all components, so the units in between keep equal variances.
    """
    first, second = (float(np.sqrt(np.square(x).mean())) for x in factors)
    scale = (second / first) ** 0.5 if first and second else 1
    return Factors(factors.first * scale, factors.second / scale)
