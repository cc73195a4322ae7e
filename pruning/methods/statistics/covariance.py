"""What consumers read (covariances), and how much their outputs matter."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from unitprune import backend
from unitprune.backend.tensors import Tensor, as_array
from unitprune.graph.execution.cursor import Cursor
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.structure import Structure
from unitprune.inputs.examples import Examples
from unitprune.methods.statistics.design_matrix import (
    MOST_COLUMNS,
    DesignMatrix,
    Folded,
    pick_places,
)
from unitprune.methods.task import weighting
from unitprune.methods.task.outputs import Output, differentiable
from unitprune.utils import blas
from unitprune.utils.workers import Workers

_ROWS_PER_COLUMN = 5
_FEWEST_ROWS = 12000
_ROWS_PER_PRODUCT = 2048
_GRADIENT_EXAMPLES = 128
_GRADIENT_ROWS = 8192
_LEAST_DOUBT = 0.2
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

    folded: Folded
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
        self._waiting += [rows] if len(rows) else []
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
        wide = self._products.ndim == 1
        with blas.threads_for(len(self._sum)):
            self._products += np.square(rows).sum(axis=0) if wide else rows.T @ rows

    def moments(self, workers: Workers) -> tuple[np.ndarray, np.ndarray, int]:
        """The mean, the covariance and the number of rows, over all workers."""
        self._flush()
        square = np.square if self._products.ndim == 1 else lambda x: np.outer(x, x)
        count, own = (
            int(workers.total(np.array(self.count))),
            self._sum / (self.count or 1),
        )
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
    layouts = {node: Folded(DesignMatrix(structure, node)) for node in nodes}
    keys = {node: id(structure.linear(node).kernel.variable) for node in nodes}
    sums = {
        keys[node]: _Sums(len(layout.ids), layout.design.linear.fit == "mean")
        for node, layout in layouts.items()
    }
    for number, chunk in examples.own_chunks(network.chunk_size(), "covariances"):
        cursor, rng = Cursor(network, chunk.inputs), np.random.default_rng(number)
        for node, layout in layouts.items():
            wanted = max(_ROWS_PER_COLUMN * len(layout.ids), _FEWEST_ROWS)
            each = math.ceil(wanted / size / layout.places)
            rows, _ = layout.design.pick(cursor, each, rng)
            sums[keys[node]].add(layout.rows(rows))
    found = {}
    for key in list(sums):
        found[key] = sums.pop(key).moments(examples.workers)
        if not np.isfinite(found[key][1]).all():
            raise ValueError(
                "The activations are not finite. Check the data and the weights."
            )
    return {
        node: Covariance(layout, *found[keys[node]]) for node, layout in layouts.items()
    }


def sensitivities(
    structure: Structure,
    examples: Examples,
    known: Mapping[Node, Covariance],
    outputs: Sequence[Output],
) -> dict[Node, np.ndarray]:
    """For each consumer, a matrix L such that an error e in a row costs |e @ L|².

    L @ L.T is the covariance of the gradients at its output, as in K-FAC (Martens
    and Grosse 2015), of random changes to the model's outputs. It needs no labels.
    A product deep in a layer has no output to look at, so the rows of its kernel's
    gradient stand in, over the size of its input. For a layer with very many
    outputs, L is diagonal, and is given as a vector.
    """
    network, rng = structure.network, np.random.default_rng(0)
    # Small models can afford more examples, and with one row each they need them.
    tape = network.chunk_size(gradients=True)
    most = min(examples.size(), max(_GRADIENT_EXAMPLES, 4 * tape))
    nodes, designs = list(known), {n: x.folded.design for n, x in known.items()}
    rows, seen = collections.defaultdict[Node, list[np.ndarray]](list), 0
    for chunk in examples.chunks(min(tape, most), "gradients"):
        gradients = _gradients(structure, chunk.inputs, nodes, outputs, rng)
        for node, gradient in zip(nodes, gradients, strict=True):
            if node.host:
                rows[node] = [sum(rows[node], as_array(gradient))]
                continue
            values = np.moveaxis(as_array(gradient), designs[node].linear.axis, -1)
            each = math.ceil(_GRADIENT_ROWS / most)
            picked = values[
                pick_places(chunk.size, list(values.shape[1:-1]), each, rng)
            ]
            if picked.shape[1] > MOST_COLUMNS:  # Only their mean square is used.
                picked = np.sqrt(np.square(picked).mean(axis=0, keepdims=True))
            rows[node].append(picked)
        if (seen := seen + chunk.size) >= most:
            break

    def weight(node: Node) -> float:
        if node.host is None:
            return designs[node].positions
        size = (known[node].variance + np.square(known[node].mean)).mean() + 1e-30
        return 1 / (seen * float(size))

    roots = {}
    for node in nodes:
        with blas.threads_for(rows[node][0].shape[1]):
            roots[node] = _root(np.concatenate(rows[node]), weight(node))
    # Every process has used the same few examples, but may have rounded differently.
    workers = examples.workers
    return {
        n: (workers.total(x) / workers.size).astype(np.float32)
        for n, x in roots.items()
    }


def _gradients(
    structure: Structure,
    inputs: list[np.ndarray],
    nodes: Sequence[Node],
    outputs: Sequence[Output],
    rng: np.random.Generator,
) -> list[Tensor]:
    network = structure.network

    def change(nudges: Any) -> Tensor:
        by_node = dict(zip(nodes, nudges, strict=True))

        kernels = {
            n: structure.linear(n).kernel.value + by_node[n] for n in nodes if n.host
        }

        def call(node: Node, xs: list[Tensor]) -> list[Tensor]:
            if node not in by_node:
                return structure.call_with(node, xs, kernels, {})
            linear = structure.linear(node)
            total = linear.add_bias(linear.apply(xs[0])) + by_node[node]
            return [structure.finish(node, total, xs[0])]

        compared = differentiable(outputs)
        values = network.run(network.feed(inputs), [x.tensor for x in compared], call)
        total = 0
        for output, x in zip(compared, values, strict=True):
            direction = output.random_direction(keras.ops.stop_gradient(x), rng)
            moved = output.scores(x) * keras.ops.convert_to_tensor(direction)
            unpadded = network.unpadded(output.tensor, x, inputs)
            if unpadded is not None:
                moved *= weighting.position_weights(moved, unpadded)
            total += keras.ops.sum(moved)
        return total

    def shape(node: Node) -> tuple[int, ...]:
        if node.host:
            return structure.linear(node).kernel.shape
        return network.shape(node.outputs[0], inputs)

    zeros = [keras.ops.zeros(shape(n), structure.linear(n).kernel.dtype) for n in nodes]
    return backend.gradient(change, zeros)


def _root(rows: np.ndarray, positions: float) -> np.ndarray:
    """A square root of the rows' second moment, pulled towards its diagonal."""
    count, width = rows.shape
    if width > MOST_COLUMNS:
        squares = np.square(rows, dtype=np.float64).mean(axis=0) * positions
        return np.sqrt((squares + squares.mean()) / 2).astype(np.float32)
    matrix = (rows.T @ rows).astype(np.float64) * positions / count
    doubt = max(_LEAST_DOUBT, width / (width + count))
    diagonal = matrix.diagonal()
    diagonal = (1 - doubt) * diagonal + doubt * diagonal.mean() + 1e-30
    matrix *= 1 - doubt
    matrix[np.diag_indices(width)] += doubt * diagonal
    return np.linalg.cholesky(matrix).astype(np.float32)
