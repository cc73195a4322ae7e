"""Batch norm as the scale and offset that it amounts to at inference."""

import keras
import numpy as np

from unitprune.graph.groups.flow import Norm


def _read(variable: keras.Variable | None, default: float = 0) -> np.ndarray:
    values = default if variable is None else keras.ops.convert_to_numpy(variable)
    return np.asarray(values, np.float64)


def affine(norm: Norm) -> tuple[np.ndarray, np.ndarray]:
    """The `scale` and `offset` for which the layer gives `scale * x + offset`."""
    scale = _read(norm.gamma, 1) / np.sqrt(_read(norm.variance) + norm.epsilon)
    return scale, _read(norm.beta) - scale * _read(norm.mean)


def set_affine(
    norm: Norm, scale: np.ndarray, offset: np.ndarray, rows: np.ndarray
) -> None:
    """Makes the layer give `scale * x + offset`, in training on such `rows` too.

    Its statistics become those of the rows [rows, units], as far as it has a gamma
    and a beta to make up for that. Without a gamma, `scale` must be its own.
    """
    if norm.gamma is not None:
        variance = rows.var(axis=0, dtype=np.float64)
        _write(norm.variance, variance)
        _write(norm.gamma, scale * np.sqrt(variance + norm.epsilon))
    if norm.beta is not None:
        mean = rows.mean(axis=0, dtype=np.float64)
        _write(norm.beta, offset + scale * mean)
    else:
        mean = -np.divide(offset, scale, out=np.zeros_like(offset), where=scale != 0)
    _write(norm.mean, mean)


def _write(variable: keras.Variable, values: np.ndarray) -> None:
    variable.assign(values.astype(variable.dtype))
