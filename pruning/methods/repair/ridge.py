"""Ridge regression that chooses its own ridge, and knows what a ReLU will hide."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import scipy.linalg

from unitprune import backend
from unitprune.backend.tensors import as_array, to_numpy
from unitprune.methods.statistics.covariance import ridge_scale

# The ridge is one of these times columns / rows, for columns of unit variance.
_RIDGES = (0.02, 0.15, 1, 6, 36, 200, 1500)
_USUAL, _WITHOUT_EVIDENCE = 3, 5
_RELU_STEPS = 3
_BLOCK_ROWS, _LINE_ROWS = 2048, 3000


class Task(NamedTuple):
    """What a layer should put out, [rows, outputs], and how that is judged.

    Attributes:
        target: The outputs.
        ceiling: The most that an output can be said to lack: 0 where a ReLU
            follows and the target is its threshold, so that any output below will
            do, and infinity elsewhere. None without a ReLU.
        spare: How many of the last rows come from examples of their own, and can
            judge the ridge. The final fit uses them too.
        intercept: Whether the bias may change.
    """

    target: np.ndarray
    ceiling: np.ndarray | None
    spare: int
    intercept: bool


def _blocks(count: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK_ROWS) for start in range(0, count, _BLOCK_ROWS))


def _times(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """x @ weights. Keras's backend is faster than NumPy, but copies its inputs."""
    weights = keras.ops.convert_to_tensor(weights)
    return np.concatenate(
        [to_numpy(keras.ops.matmul(x[rows], weights)) for rows in _blocks(len(x))]
    )


def _against(x: np.ndarray, values: np.ndarray) -> np.ndarray:
    """x.T @ values, likewise."""
    parts = (
        keras.ops.matmul(keras.ops.transpose(values[rows]), x[rows])
        for rows in _blocks(len(x))
    )
    return as_array(sum(parts)).T


@backend.full_precision()
def solve(
    x: np.ndarray, weights: np.ndarray, bias: np.ndarray, task: Task
) -> tuple[np.ndarray, np.ndarray]:
    """New weights and bias for `x @ weights + bias`, pulled towards the given ones.

    Args:
        x: The rows, [rows, columns]. It is overwritten.
        weights: [columns, outputs].
        bias: [outputs].
        task: What the result should be.
    """
    mean = x.mean(axis=0, dtype=np.float64).astype(x.dtype) * task.intercept
    x -= mean
    scale = np.sqrt(ridge_scale(_dot(x, x) / len(x)))[:, None]
    x /= scale.T
    columns, basis = x.shape[1], None
    error = task.target - _times(x, weights * scale)
    error -= bias + mean @ weights
    if columns > len(x):
        # The solution lies in the span of the rows, which is the smaller space.
        basis, triangle = scipy.linalg.qr(x.T, mode="economic", check_finite=False)
        x = np.ascontiguousarray(triangle.T)
    unmet = _unmet(error, task.ceiling)
    shift = unmet.mean(axis=0) * task.intercept
    unmet = unmet - shift
    moments = _against(x, unmet)
    factor, ridge = _choose_ridge(x, unmet, moments, task.spare, columns)
    if task.ceiling is None:
        change = _divide(factor, moments)
    else:
        change, shift = _descend(x, error, task, factor, ridge, moments)
    change = (change if basis is None else basis @ change) / scale
    return weights + change, bias + shift - mean @ change


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The inner product of each pair of columns."""
    return np.einsum("ij,ij->j", a, b)


def _unmet(error: np.ndarray, ceiling: np.ndarray | None) -> np.ndarray:
    return error if ceiling is None else np.minimum(error, ceiling)


def _factor(gram: np.ndarray, ridge: float) -> Any:
    damped = gram.copy()
    # Single precision needs a ridge that is not lost in the largest eigenvalue.
    damped[np.diag_indices(len(gram))] += ridge + 2e-6 * gram.trace()
    return scipy.linalg.cho_factor(damped.T, overwrite_a=True, check_finite=False)


def _divide(factor: Any, values: np.ndarray) -> np.ndarray:
    return scipy.linalg.cho_solve(factor, values, check_finite=False)


def _choose_ridge(
    x: np.ndarray, error: np.ndarray, moments: np.ndarray, spare: int, columns: int
) -> tuple[Any, float]:
    """Walks along `_RIDGES` while the spare rows gain. Then factors all rows."""
    cut = len(x) - spare
    gram, choice = x[:cut].T @ x[:cut], _WITHOUT_EVIDENCE
    if spare:
        moments, losses = moments - x[cut:].T @ error[cut:], dict[int, float]()
        shares = (_dot(error, error) + 1e-30) ** -0.5

        def loss(index: int) -> float:
            if index not in losses and 0 <= index < len(_RIDGES):
                weights = _divide(_factor(gram, _RIDGES[index] * columns), moments)
                gaps = x[cut:] @ weights - error[cut:]
                losses[index] = float(_dot(gaps, gaps) @ shares)
            return losses.get(index, np.inf)

        choice = _USUAL
        for step in (1, -1):
            while loss(choice + step) < loss(choice):
                choice += step
            if choice != _USUAL:
                break
        gram += x[cut:].T @ x[cut:]
    return _factor(gram, _RIDGES[choice] * columns), _RIDGES[choice] * columns


def _descend(
    x: np.ndarray,
    error: np.ndarray,
    task: Task,
    factor: Any,
    ridge: float,
    moments: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Conjugate gradients for each output, on the error that the ReLU lets through.

    The objective is that of Zhang et al. 2015, "Accelerating Very Deep
    Convolutional Networks for Classification and Detection". `moments` is its
    slope at the start.
    """
    count, columns = x.shape
    # The last row is the bias.
    total = way = np.zeros((columns + 1, error.shape[1]), error.dtype)
    last, unmet = np.inf, _unmet(error, task.ceiling)
    for number in range(_RELU_STEPS):
        if number:
            moments = _against(x, unmet) - ridge * total[:-1]
        slope = np.vstack([moments, unmet.sum(axis=0) * task.intercept])
        steepest = np.vstack([_divide(factor, moments), slope[-1] / count])
        size = _dot(slope, steepest) + 1e-30
        way, last = steepest + size / last * way, size
        moved = _times(x, way[:-1])
        moved += way[-1]
        step = _line_search(
            error, moved, task, _dot(slope, way), ridge * _dot(way[:-1], way[:-1])
        )
        total = total + step * way
        if number + 1 < _RELU_STEPS:
            moved *= step
            error -= moved
            unmet = _unmet(error, task.ceiling)
    return total[:-1], total[-1]


def _line_search(
    error: np.ndarray,
    moved: np.ndarray,
    task: Task,
    pull: np.ndarray,
    stiffness: np.ndarray,
) -> np.ndarray:
    """How far each output should go along `moved`, by the secant method on some rows.

    `pull` is the slope at the start, and `stiffness` the ridge's curvature.
    """
    rows, count = slice(None, None, -(-len(error) // _LINE_ROWS)), len(error)
    error, moved = error[rows], moved[rows]
    ceiling = None if task.ceiling is None else task.ceiling[rows]
    # With every row counting, the curve is as steep as it can be.
    steepest, start = _dot(moved, moved), _dot(_unmet(error, ceiling), moved)
    bend = steepest
    for _ in range(3):
        step = pull / (bend * count / len(error) + stiffness + 1e-30)
        drop = start - _dot(_unmet(error - step * moved, ceiling), moved)
        bend = np.clip(drop / np.where(step, step, 1), 0.05 * steepest, steepest)
    return pull / (bend * count / len(error) + stiffness + 1e-30)
