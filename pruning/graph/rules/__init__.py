"""One rule for each layer family. Importing a family's file registers it."""

from unitprune.graph.rules import (
    activation,
    fixed,
    linear,
    merging,
    normalization,
    routing,
)
from unitprune.graph.rules.registry import find_rule, rule

__all__ = [
    "activation",
    "find_rule",
    "fixed",
    "linear",
    "merging",
    "normalization",
    "routing",
    "rule",
]
