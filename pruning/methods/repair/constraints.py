"""Keeps a refit within the constraints on a model's weights, such as `UnitNorm`.

Training enforces them after its first step, so a fit that broke one would be lost.
"""

from collections.abc import Callable, Iterable

import keras
import numpy as np
import scipy.linalg

from unitprune.graph.groups.linear import View
from unitprune.graph.surgery.rebuilt import Rebuilt

Projection = Callable[[np.ndarray], np.ndarray]

# A constraint holds if it moves the weights by less than this share of their norm.
_TOLERANCE = 1e-4
# ADMM's penalties, as shares of the mean curvature. They rise, so that the iterates
# move freely at first and then settle, even on a sphere.
_PENALTIES = np.geomspace(1e-3, 10, 80)
# The share of the mean curvature that pulls towards the free fit in every direction.
_RIDGE = 1e-3


def _project(variable: keras.Variable, value: np.ndarray) -> np.ndarray:
    tensor = keras.ops.convert_to_tensor(value, variable.dtype)
    return keras.ops.convert_to_numpy(variable.constraint(tensor))


def _is_near(projected: np.ndarray, value: np.ndarray) -> bool:
    return bool(np.linalg.norm(projected - value) <= _TOLERANCE * np.linalg.norm(value))


def _carries_over(old: keras.Variable, new: keras.Variable) -> bool:
    if old.constraint is None or new.constraint is None:
        return False
    try:
        fits = _project(new, new.numpy()).shape == tuple(new.shape)
    except Exception:  # A user's constraint may hold an array of the old shape.
        return False
    return fits and _is_near(_project(old, old.numpy()), old.numpy())


class Constraints:
    """Those of a narrow model's constraints that the full model's weights satisfy."""

    def __init__(self, rebuilt: Rebuilt) -> None:
        copies = rebuilt.variables
        self._variables = {
            id(new): new
            for old in rebuilt.original.model.weights
            if (new := copies.get(id(old))) is not None and _carries_over(old, new)
        }

    def enforce(self, but: Iterable[keras.Variable] = ()) -> None:
        """Projects the weights onto their constraints, all `but` some."""
        for key in self._variables.keys() - set(map(id, but)):
            variable = self._variables[key]
            variable.assign(_project(variable, variable.numpy()))

    def projection(self, view: View | None) -> Projection | None:
        """The constraint on a kernel or a bias, for values of any shape, or None."""
        if view is None or id(view.variable) not in self._variables:
            return None

        def project(values: np.ndarray) -> np.ndarray:
            stored = _project(view.variable, view.stored(values.reshape(view.shape)))
            viewed = view.read(keras.ops.convert_to_tensor(stored))
            return keras.ops.convert_to_numpy(viewed).reshape(values.shape)

        return project


def nearest_layer(
    x: np.ndarray,
    kernel: np.ndarray,
    bias: np.ndarray | None,
    on_kernel: Projection | None,
    on_bias: Projection | None,
) -> tuple[np.ndarray, np.ndarray]:
    """The allowed kernel and bias whose outputs are nearest to `x @ kernel + bias`.

    Args:
        x: Inputs, [rows, columns].
        kernel: [columns, outputs].
        bias: [outputs]. None for a layer that has none, whose new bias is zero.
        on_kernel: The kernel's constraint, if it has one.
        on_bias: Likewise.
    """
    project_kernel = on_kernel or np.asarray
    if bias is None:
        return _nearest(x, kernel, project_kernel), np.zeros(kernel.shape[1])
    if on_bias is None:
        mean = x.mean(axis=0)
        allowed = _nearest(x - mean, kernel, project_kernel)
        return allowed, bias + mean @ (kernel - allowed)
    both = _nearest(
        np.column_stack([x, np.ones(len(x), x.dtype)]),
        np.vstack([kernel, bias]),
        lambda w: np.vstack([project_kernel(w[:-1]), on_bias(w[-1])]),
    )
    return both[:-1], both[-1]


def _nearest(x: np.ndarray, free: np.ndarray, project: Projection) -> np.ndarray:
    """Minimises |x @ (w - free)|² over the w that `project` leaves as they are.

    It is ADMM (Boyd et al. 2011), which needs nothing of a constraint but that.
    """
    best = allowed = project(free)
    if _is_near(allowed, free):
        return allowed
    _, singular, axes = scipy.linalg.svd(x, full_matrices=False, check_finite=False)
    curvature = np.square(singular)[:, None]
    mean_curvature = curvature.sum() / len(free) or 1.0

    def error(weights: np.ndarray) -> float:
        gap = weights - free
        seen = (curvature * np.square(axes @ gap)).sum()
        return float(seen + _RIDGE * mean_curvature * np.square(gap).sum())

    least, multiplier = error(best), np.zeros_like(free)
    for penalty in (mean_curvature * _PENALTIES).tolist():
        # The step solves (xᵀx + damping) (weights - free) = right_side, by x's SVD.
        right_side = penalty * (allowed - free) - multiplier
        damping = penalty + _RIDGE * mean_curvature
        in_row_space = axes.T @ (
            curvature / (curvature + damping) * (axes @ right_side)
        )
        weights = free + (right_side - in_row_space) / damping
        allowed = project(weights + multiplier / penalty)
        multiplier += penalty * (weights - allowed)
        if (found := error(allowed)) < least:
            least, best = found, allowed
    return best
