"""The mean and the covariance of what each layer reads."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from unitprune.graph.execution.cursor import Cursor
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.structure import Structure
from unitprune.inputs.examples import Examples
from unitprune.methods.statistics.design_matrix import (
    MOST_COLUMNS,
    DesignMatrix,
    FoldedMatrix,
)
from unitprune.utils import blas
from unitprune.utils.workers import Workers

_ROWS_PER_COLUMN = 5
_FEWEST_ROWS = 12000
_ROWS_PER_PRODUCT = 2048
# With more columns, the ridge is large enough for single precision.
_MOST_DOUBLE_COLUMNS = 1000
# A column's ridge grows with its own variance, and a little with the mean of all.
_SHARED_VARIANCE = 0.05


@dataclasses.dataclass(frozen=True)
class Covariance:
    """The statistics of a consumer's input rows.

    Attributes:
        folded: How rows and weights are laid out.
        mean: [columns].
        matrix: Centred, [columns, columns]. For a layer that is grouped, or too wide
            even when folded, only its diagonal, so that a refit is a mean repair.
        rows: How many rows were seen.
    """

    folded: FoldedMatrix
    mean: np.ndarray
    matrix: np.ndarray
    rows: int

    @property
    def variance(self) -> np.ndarray:
        """[columns]."""
        return self.matrix if self.matrix.ndim == 1 else self.matrix.diagonal()

    @property
    def ridge(self) -> np.ndarray:
        """What to add to the diagonal. It is larger where rows are scarce."""
        least = 1e-4 if len(self.mean) <= _MOST_DOUBLE_COLUMNS else 5e-3
        return max(0.1 * len(self.mean) / self.rows, least) * ridge_scale(self.variance)

    def damped(self, columns: np.ndarray) -> np.ndarray:
        """A copy of the matrix with its ridge, for these columns in this order."""
        matrix = self.matrix.take(columns, axis=0).take(columns, axis=1)
        if len(columns) <= _MOST_DOUBLE_COLUMNS:
            matrix = matrix.astype(np.float64)
        matrix[np.diag_indices(len(columns))] += self.ridge[columns]
        return matrix


def ridge_scale(variance: np.ndarray) -> np.ndarray:
    """The size that each column's ridge is relative to. It is never zero."""
    return variance + (_SHARED_VARIANCE * variance.mean() or 1)


def require_finite(moments: np.ndarray) -> None:
    """Refuses moments of activations that have NaN or infinity."""
    if not np.isfinite(moments).all():
        raise ValueError(
            "The activations are not finite. Check the data and the weights."
        )


class _Sums:
    """Multiplies in float32, and accumulates in float64."""

    def __init__(self, columns: int, diagonal: bool) -> None:
        self.count, self._waiting = 0, list[np.ndarray]()
        self._origin = np.zeros(columns, np.float32)
        self._sum = np.zeros(columns)
        self._products = np.zeros(
            (columns,) * (1 if diagonal or columns > MOST_COLUMNS else 2)
        )

    def add(self, rows: np.ndarray) -> None:
        if len(rows):
            self._waiting.append(rows)
        if sum(map(len, self._waiting)) >= _ROWS_PER_PRODUCT:
            self._flush()

    def _flush(self) -> None:
        if not self._waiting:
            return
        rows, self._waiting = np.concatenate(self._waiting), []
        if not self.count:
            self._origin = rows.mean(axis=0)  # Nearly centred rows lose no digits.
        rows -= self._origin
        self.count += len(rows)
        self._sum += rows.sum(axis=0, dtype=np.float64)
        is_diagonal = self._products.ndim == 1
        with blas.threads_for(len(self._sum)):
            self._products += (
                np.square(rows).sum(axis=0) if is_diagonal else rows.T @ rows
            )

    def moments(self, workers: Workers) -> tuple[np.ndarray, np.ndarray, int]:
        """The mean, the covariance and the number of rows, over all workers."""
        self._flush()
        square = np.square if self._products.ndim == 1 else lambda x: np.outer(x, x)
        count = int(workers.total(np.array(self.count)))
        own = self._sum / (self.count or 1)  # This worker's mean, from its origin.
        mean = workers.total((own + self._origin) * self.count) / count
        self._products -= square(own * self.count**0.5)
        if workers.size > 1:
            self._products += square((own + self._origin - mean) * self.count**0.5)
        return mean, (workers.total(self._products) / count).astype(np.float32), count


def covariances(
    structure: Structure, examples: Examples, nodes: Sequence[Node]
) -> dict[Node, Covariance]:
    """The consumers' covariances, from one pass with sampled positions.

    The calls of a shared layer are pooled.
    """
    network, size = structure.network, examples.size()
    layouts = {node: FoldedMatrix(DesignMatrix(structure, node)) for node in nodes}
    keys = {node: id(structure.linear(node).kernel.variable) for node in nodes}
    sums = {
        keys[node]: _Sums(len(layout.ids), layout.design_matrix.linear.fit == "mean")
        for node, layout in layouts.items()
    }
    for number, chunk in examples.own_chunks(network.chunk_size(), "covariances"):
        cursor, rng = Cursor(network, chunk.inputs), np.random.default_rng(number)
        for node, layout in layouts.items():
            wanted = max(_ROWS_PER_COLUMN * len(layout.ids), _FEWEST_ROWS)
            each = math.ceil(wanted / size / layout.places)
            rows, _ = layout.design_matrix.pick(cursor, each, rng)
            sums[keys[node]].add(layout.rows(rows))
    found = {}
    for key in list(sums):
        found[key] = sums.pop(key).moments(examples.workers)
        require_finite(found[key][1])
    for node in nodes:
        if structure.facts[node.host or node].sums:
            # No bias can take up the mean there, so it is part of the error.
            mean, variance, count = found[keys[node]]
            found[keys[node]] = np.zeros_like(mean), variance + np.square(mean), count
    return {
        node: Covariance(layout, *found[keys[node]]) for node, layout in layouts.items()
    }
