"""What is written once for each of Keras's backends, or needs Keras's internals."""

from unitprune.backend.functions import (
    compiled,
    dense,
    gradient,
    scan,
    scope,
    select,
    wait,
    within,
)

__all__ = ["compiled", "dense", "gradient", "scan", "scope", "select", "wait", "within"]
