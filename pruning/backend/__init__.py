"""What is written once for each of Keras's backends, or needs Keras's internals."""

from unitprune.backend.functions import (
    compiled,
    compiled_if_reused,
    dense,
    full_precision,
    is_tensorflow,
    library_call,
    scan,
    scope,
    select,
    wait,
    within,
)
from unitprune.backend.gradients import gradient, no_gradients, training_step

__all__ = [
    "compiled",
    "compiled_if_reused",
    "dense",
    "full_precision",
    "gradient",
    "is_tensorflow",
    "library_call",
    "no_gradients",
    "scan",
    "scope",
    "select",
    "training_step",
    "wait",
    "within",
]
