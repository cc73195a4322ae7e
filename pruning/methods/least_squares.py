"""Ridge regression that chooses its own ridge, and knows what a ReLU will hide."""

from typing import Any, NamedTuple

import keras
import numpy as np
import scipy.linalg

from unitprune.methods.covariance import ridge_scale
from unitprune.methods.distance import as_array

# The ridge is one of these times columns / rows, for columns of unit variance.
_RIDGES = (0.02, 0.15, 1, 6, 36, 200, 1500)
_USUAL, _WITHOUT_EVIDENCE = 3, 5
_RELU_STEPS = 3


class Task(NamedTuple):
    """What a layer should put out, [rows, outputs], and how that is judged.

    Attributes:
        target: The outputs.
        floor: True where any output below the target will do, because a ReLU
            follows and the target is its threshold. None without a ReLU.
        spare: How many of the last rows come from examples of their own, and can
            judge the ridge. The final fit uses them too.
        intercept: Whether the bias may change.
    """

    target: np.ndarray
    floor: np.ndarray | None
    spare: int
    intercept: bool


class _Rows:
    """A large matrix X. Keras's backend multiplies faster than NumPy's BLAS."""

    def __init__(self, x: np.ndarray) -> None:
        self._x, self.shape = keras.ops.convert_to_tensor(x), x.shape

    def times(self, weights: np.ndarray) -> np.ndarray:
        """X @ weights."""
        return as_array(keras.ops.matmul(self._x, weights))

    def against(self, values: np.ndarray) -> np.ndarray:
        """X.T @ values."""
        return as_array(keras.ops.matmul(keras.ops.transpose(values), self._x)).T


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
    rows, columns, basis = _Rows(x), x.shape[1], None
    error = task.target - rows.times(weights * scale)
    error -= bias + mean @ weights
    if columns > len(x):
        # The solution lies in the span of the rows, which is the smaller space.
        basis, triangle = scipy.linalg.qr(x.T, mode="economic", check_finite=False)
        x = np.ascontiguousarray(triangle.T)
        rows = _Rows(x)
    unmet = _unmet(error, task.floor)
    shift = unmet.mean(axis=0) * task.intercept
    unmet = unmet - shift
    moments = rows.against(unmet)
    factor, ridge = _choose_ridge(x, unmet, moments, task.spare, columns)
    change = _divide(factor, moments)
    if task.floor is not None:
        change, shift = _descend(rows, error, task, factor, ridge, moments)
    change = (change if basis is None else basis @ change) / scale
    return weights + change, bias + shift - mean @ change


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The inner product of each pair of columns."""
    return np.einsum("ij,ij->j", a, b)


def _unmet(error: np.ndarray, floor: np.ndarray | None) -> np.ndarray:
    return error if floor is None else error * ~(floor & (error > 0))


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
    rows: _Rows,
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
    count, columns = rows.shape
    # The last row is the bias.
    total = way = np.zeros((columns + 1, error.shape[1]), error.dtype)
    last, unmet = np.inf, _unmet(error, task.floor)
    for number in range(_RELU_STEPS):
        if number:
            moments = rows.against(unmet) - ridge * total[:-1]
        slope = np.vstack([moments, unmet.sum(axis=0) * task.intercept])
        steepest = np.vstack([_divide(factor, moments), slope[-1] / count])
        size = _dot(slope, steepest) + 1e-30
        way, last = steepest + size / last * way, size
        moved = rows.times(way[:-1]) + way[-1]
        squares = np.square(moved)
        for _ in range(2):  # Newton's method along the line.
            pull = _dot(unmet, moved) - ridge * _dot(total[:-1], way[:-1])
            bend = _dot(squares, unmet != 0) + ridge * _dot(way[:-1], way[:-1])
            # Rows that start to count can make the curve far steeper than it is here.
            step = pull / np.maximum(bend, 0.02 * squares.sum(axis=0) + 1e-30)
            total = total + step * way
            error -= step * moved
            unmet = _unmet(error, task.floor)
    return total[:-1], total[-1]
