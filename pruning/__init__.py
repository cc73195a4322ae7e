"""Unit (structured) pruning for Keras 3.

Names load on first use, so importing the package does not start TensorFlow.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unitprune.finetuning import finetune
    from unitprune.graph.flow import Flow
    from unitprune.graph.plan import Plan
    from unitprune.graph.rules import rule
    from unitprune.methods.masks import masks
    from unitprune.methods.scoring import register_scorer
    from unitprune.methods.statistics import UnitStats
    from unitprune.oneshot import Result, prune
    from unitprune.pruner import UnitPruner
    from unitprune.surgery import (
        Analysis,
        add_biases,
        analyze,
        apply_plan,
        plan_removal,
        remove_masked,
        remove_units,
    )

__all__ = [
    "Analysis",
    "Flow",
    "Plan",
    "Result",
    "UnitPruner",
    "UnitStats",
    "add_biases",
    "analyze",
    "apply_plan",
    "finetune",
    "masks",
    "plan_removal",
    "prune",
    "register_scorer",
    "remove_masked",
    "remove_units",
    "rule",
]

_HOMES = {
    "Analysis": "surgery",
    "Flow": "graph.flow",
    "Plan": "graph.plan",
    "Result": "oneshot",
    "UnitPruner": "pruner",
    "UnitStats": "methods.statistics",
    "add_biases": "surgery",
    "analyze": "surgery",
    "apply_plan": "surgery",
    "finetune": "finetuning",
    "masks": "methods.masks",
    "plan_removal": "surgery",
    "prune": "oneshot",
    "register_scorer": "methods.scoring",
    "remove_masked": "surgery",
    "remove_units": "surgery",
    "rule": "graph.rules",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    public = name.isidentifier() and not name.startswith("_")
    if public and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
