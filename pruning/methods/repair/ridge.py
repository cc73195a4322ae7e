"""Ridge regression that chooses its own ridge, and knows what a ReLU will hide."""

import math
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
# Indices of those: where the search starts, and the choice with no validation rows.
_FIRST_TRIED, _WITHOUT_EVIDENCE = 3, 5
# Steps of conjugate gradients. Each costs two products with all the rows.
_RELU_STEPS = 3
_BLOCK_ROWS = 2048
_LINE_SEARCH_ROWS = 3000


class Problem(NamedTuple):
    """What a layer should put out, [rows, outputs], and how that is judged.

    Attributes:
        target: The outputs.
        ceiling: The most that an output can be said to lack: 0 where a ReLU
            follows and the target is its threshold, so that any output below will
            do, and infinity elsewhere. None without a ReLU.
        validation_rows: How many of the last rows come from examples of their own,
            and can judge the ridge. The final fit uses them too.
        intercept: Whether the bias may change.
    """

    target: np.ndarray
    ceiling: np.ndarray | None
    validation_rows: int
    intercept: bool


def _blocks(count: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK_ROWS) for start in range(0, count, _BLOCK_ROWS))


def _matmul(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """x @ weights. Keras's backend is faster than NumPy, but copies its inputs."""
    weights = keras.ops.convert_to_tensor(weights)
    return np.concatenate(
        [to_numpy(keras.ops.matmul(x[rows], weights)) for rows in _blocks(len(x))]
    )


def _transposed_matmul(x: np.ndarray, values: np.ndarray) -> np.ndarray:
    """x.T @ values, likewise."""
    parts = (
        keras.ops.matmul(keras.ops.transpose(values[rows]), x[rows])
        for rows in _blocks(len(x))
    )
    return as_array(sum(parts)).T


@backend.full_precision()
def solve(
    x: np.ndarray, weights: np.ndarray, bias: np.ndarray, problem: Problem
) -> tuple[np.ndarray, np.ndarray]:
    """New weights and bias for `x @ weights + bias`, pulled towards the given ones.

    Args:
        x: The rows, [rows, columns]. It is overwritten.
        weights: [columns, outputs].
        bias: [outputs].
        problem: What the result should be.
    """
    mean = x.mean(axis=0, dtype=np.float64).astype(x.dtype) * problem.intercept
    x -= mean
    scale = np.sqrt(ridge_scale(_column_dots(x, x) / len(x)))[:, None]
    x /= scale.T
    columns, basis = x.shape[1], None
    error = problem.target - _matmul(x, weights * scale)
    error -= bias + mean @ weights
    if columns > len(x):
        # The solution lies in the span of the rows, which is the smaller space.
        basis, triangle = scipy.linalg.qr(x.T, mode="economic", check_finite=False)
        x = np.ascontiguousarray(triangle.T)
    visible = _visible_error(error, problem.ceiling)
    shift = visible.mean(axis=0) * problem.intercept
    visible = visible - shift
    moments = _transposed_matmul(x, visible)
    factor, ridge = _choose_ridge(x, visible, moments, problem.validation_rows, columns)
    if problem.ceiling is None:
        change = _cholesky_solve(factor, moments)
    else:
        change, shift = _conjugate_gradients(x, error, problem, factor, ridge, moments)
    change = (change if basis is None else basis @ change) / scale
    return weights + change, bias + shift - mean @ change


def _column_dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The inner product of each pair of columns."""
    return np.einsum("ij,ij->j", a, b)


def _visible_error(error: np.ndarray, ceiling: np.ndarray | None) -> np.ndarray:
    """The part of an error that a ReLU does not hide."""
    return error if ceiling is None else np.minimum(error, ceiling)


def _cholesky(gram: np.ndarray, ridge: float) -> Any:
    damped = gram.copy()
    # Single precision needs a ridge that is not lost in the largest eigenvalue.
    damped[np.diag_indices(len(gram))] += ridge + 2e-6 * gram.trace()
    return scipy.linalg.cho_factor(damped.T, overwrite_a=True, check_finite=False)


def _cholesky_solve(factor: Any, values: np.ndarray) -> np.ndarray:
    return scipy.linalg.cho_solve(factor, values, check_finite=False)


def _choose_ridge(
    x: np.ndarray,
    error: np.ndarray,
    moments: np.ndarray,
    validation_rows: int,
    columns: int,
) -> tuple[Any, float]:
    """Walks along `_RIDGES` while the validation loss falls. Then factors all rows."""
    fitted_rows = len(x) - validation_rows
    gram, choice = x[:fitted_rows].T @ x[:fitted_rows], _WITHOUT_EVIDENCE
    if validation_rows:
        moments, losses = (
            moments - x[fitted_rows:].T @ error[fitted_rows:],
            dict[int, float](),
        )
        shares = (_column_dots(error, error) + 1e-30) ** -0.5

        def loss(index: int) -> float:
            if index not in losses and 0 <= index < len(_RIDGES):
                weights = _cholesky_solve(
                    _cholesky(gram, _RIDGES[index] * columns), moments
                )
                gaps = x[fitted_rows:] @ weights - error[fitted_rows:]
                losses[index] = float(_column_dots(gaps, gaps) @ shares)
            return losses.get(index, np.inf)

        choice = _FIRST_TRIED
        for step in (1, -1):
            while loss(choice + step) < loss(choice):
                choice += step
            if choice != _FIRST_TRIED:
                break
        gram += x[fitted_rows:].T @ x[fitted_rows:]
    return _cholesky(gram, _RIDGES[choice] * columns), _RIDGES[choice] * columns


def _conjugate_gradients(
    x: np.ndarray,
    error: np.ndarray,
    problem: Problem,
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
    total = direction = np.zeros((columns + 1, error.shape[1]), error.dtype)
    last_size = np.inf
    visible = _visible_error(error, problem.ceiling)
    for number in range(_RELU_STEPS):
        if number:
            moments = _transposed_matmul(x, visible) - ridge * total[:-1]
        slope = np.vstack([moments, visible.sum(axis=0) * problem.intercept])
        preconditioned = np.vstack(
            [_cholesky_solve(factor, moments), slope[-1] / count]
        )
        size = _column_dots(slope, preconditioned) + 1e-30
        direction = preconditioned + size / last_size * direction  # Fletcher-Reeves.
        last_size = size
        moved = _matmul(x, direction[:-1])
        moved += direction[-1]
        ridge_curvature = ridge * _column_dots(direction[:-1], direction[:-1])
        descent = _column_dots(slope, direction)
        step = _line_search(error, moved, problem, descent, ridge_curvature)
        # The search sees only some rows, and can overshoot by far for an output that
        # is seldom active. The step for the steepest possible curve never does.
        before = _objective(visible, total, ridge)
        visible = _visible_error(error - step * moved, problem.ceiling)
        is_better = _objective(visible, total + step * direction, ridge) <= before
        safe = descent / (_column_dots(moved, moved) + ridge_curvature + 1e-30)
        step = np.where(is_better, step, safe)
        total = total + step * direction
        if number + 1 < _RELU_STEPS:
            moved *= step
            error -= moved
            visible = _visible_error(error, problem.ceiling)
    return total[:-1], total[-1]


def _objective(visible: np.ndarray, change: np.ndarray, ridge: float) -> np.ndarray:
    """What each output minimises. The last row of `change` is the bias."""
    weights = change[:-1]
    return _column_dots(visible, visible) + ridge * _column_dots(weights, weights)


def _line_search(
    error: np.ndarray,
    moved: np.ndarray,
    problem: Problem,
    slope: np.ndarray,
    ridge_curvature: np.ndarray,
) -> np.ndarray:
    """How far each output should go along `moved`, by the secant method on some rows.

    `slope` is the objective's at the start, and `ridge_curvature` the penalty's.
    """
    count = len(error)
    rows = slice(None, None, math.ceil(count / _LINE_SEARCH_ROWS))
    error, moved = error[rows], moved[rows]
    ceiling = None if problem.ceiling is None else problem.ceiling[rows]
    # With every row counting, the curve is as steep as it can be.
    steepest = _column_dots(moved, moved)
    start = _column_dots(_visible_error(error, ceiling), moved)
    curvature = steepest
    for _ in range(3):
        step = slope / (curvature * count / len(error) + ridge_curvature + 1e-30)
        drop = start - _column_dots(
            _visible_error(error - step * moved, ceiling), moved
        )
        curvature = np.clip(drop / np.where(step, step, 1), 0.05 * steepest, steepest)
    return slope / (curvature * count / len(error) + ridge_curvature + 1e-30)
