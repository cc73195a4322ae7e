"""From any backend's tensors to NumPy."""

from typing import Any

import keras
import numpy as np

Tensor = Any


def to_numpy(x: Tensor) -> np.ndarray:
    """A tensor or variable on any device as an array, which may share its memory."""
    if isinstance(x, keras.Variable):
        return x.numpy()
    if keras.backend.backend() == "torch" and keras.ops.is_tensor(x):
        return keras.ops.convert_to_numpy(x)
    return np.asarray(x)


def as_array(x: Tensor) -> np.ndarray:
    """A tensor as a float32 array, which on a CPU may share its memory."""
    return to_numpy(x).astype(np.float32, copy=False)
