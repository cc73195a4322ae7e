"""How much an error in each layer's output matters to the model's outputs."""

import collections
import math
from collections.abc import Mapping, Sequence

import keras
import numpy as np

from unitprune.backend.tensors import Tensor, as_array
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups import costs
from unitprune.graph.groups.structure import Structure
from unitprune.inputs.examples import Examples
from unitprune.methods.statistics import gradients
from unitprune.methods.statistics.covariance import Covariance
from unitprune.methods.statistics.design_matrix import MOST_COLUMNS, pick_places
from unitprune.methods.task import weighting
from unitprune.methods.task.outputs import Output, differentiable
from unitprune.utils import blas

# The backward pass gets this many examples, or fewer if they would pass the MACs.
_GRADIENT_EXAMPLES, _FEWEST_EXAMPLES, _GRADIENT_MACS = 128, 32, 6e11
_GRADIENT_ROWS = 8192
# The least weight of the diagonal in a second moment. More is steadier, and blunter.
_LEAST_SHRINKAGE = 0.2


def sensitivities(
    structure: Structure,
    examples: Examples,
    covariances: Mapping[Node, Covariance],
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
    chunk_size = network.chunk_size(gradients=True)
    affordable = _GRADIENT_MACS / (costs.macs(structure, structure.keep_all()) or 1)
    usual = int(np.clip(affordable, _FEWEST_EXAMPLES, _GRADIENT_EXAMPLES))
    most = min(examples.size(), max(usual, 4 * chunk_size))
    nodes = list(covariances)
    rows, seen = collections.defaultdict[Node, list[np.ndarray]](list), 0
    for chunk in examples.chunks(min(chunk_size, most), "gradients"):
        found = _gradients(structure, chunk.inputs, nodes, outputs, rng)
        for node, gradient in zip(nodes, found, strict=True):
            if node.host:
                rows[node] = [sum(rows[node], as_array(gradient))]
                continue
            values = np.moveaxis(as_array(gradient), structure.linear(node).axis, -1)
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
            return covariances[node].folded.design_matrix.positions
        size = (
            covariances[node].variance + np.square(covariances[node].mean)
        ).mean() + 1e-30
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
    network, compared = structure.network, differentiable(outputs)

    def random_change(values: list[Tensor]) -> Tensor:
        total = 0
        for output, x in zip(compared, values, strict=True):
            direction = output.random_direction(keras.ops.stop_gradient(x), rng)
            moved = output.scores(x) * keras.ops.convert_to_tensor(direction)
            unpadded = network.unpadded(output.tensor, x, inputs)
            if unpadded is not None:
                moved *= weighting.position_weights(moved, unpadded)
            total += keras.ops.sum(moved)
        return total

    tensors = [output.tensor for output in compared]
    found = gradients.gradients(
        structure, inputs, random_change, tensors, products=nodes
    )
    return found.products


def _root(rows: np.ndarray, positions: float) -> np.ndarray:
    """A square root of the rows' second moment, pulled towards its diagonal."""
    count, width = rows.shape
    if width > MOST_COLUMNS:
        squares = np.square(rows, dtype=np.float64).mean(axis=0) * positions
        return np.sqrt((squares + squares.mean()) / 2).astype(np.float32)
    matrix = (rows.T @ rows).astype(np.float64) * positions / count
    shrinkage = max(_LEAST_SHRINKAGE, width / (width + count))
    diagonal = matrix.diagonal()
    diagonal = (1 - shrinkage) * diagonal + shrinkage * diagonal.mean() + 1e-30
    matrix *= 1 - shrinkage
    matrix[np.diag_indices(width)] += shrinkage * diagonal
    return np.linalg.cholesky(matrix).astype(np.float32)
