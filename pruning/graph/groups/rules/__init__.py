"""One rule for each layer family. Importing a family's file registers it."""

from unitprune.graph.groups.rules import (
    activation,
    applications,
    attention,
    contraction,
    convolution,
    dense,
    elementwise,
    joining,
    locked,
    normalization,
    pixel_shuffle,
    recurrent,
    reduction,
    reshaping,
    routing,
)
from unitprune.graph.groups.rules.registry import find_rule, rule

__all__ = [
    "activation",
    "applications",
    "attention",
    "contraction",
    "convolution",
    "dense",
    "elementwise",
    "find_rule",
    "joining",
    "locked",
    "normalization",
    "pixel_shuffle",
    "recurrent",
    "reduction",
    "reshaping",
    "routing",
    "rule",
]
