"""TensorFlow, imported on first use: on JAX and PyTorch most calls never need it.

A module that takes `tf` from here must use it only inside functions.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

__all__ = ["errors", "tf"]


class _OnFirstUse:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Tools probe every global for such names.
            raise AttributeError(name)
        try:
            return getattr(importlib.import_module("tensorflow"), name)
        except ImportError as error:
            raise ValueError(
                "Photos, datasets, checkpoints, SavedModels and remote paths need "
                f"TensorFlow, which cannot be imported ({error}). Install it, or give "
                "a .keras file, and data as .npy or .npz."
            ) from error


if TYPE_CHECKING:
    import tensorflow as tf
else:
    tf = _OnFirstUse()


def errors(*names: str) -> tuple[type[Exception], ...]:
    """Classes of `tf.errors` to catch. Until TensorFlow is imported, there are none."""
    loaded = sys.modules.get("tensorflow")
    return tuple(getattr(loaded.errors, name) for name in names if loaded)
