"""Unit (structured) pruning for Keras 3.

Names load on first use, so importing the package does not start Keras.
"""

from typing import TYPE_CHECKING

from unitprune.utils import lazy

if TYPE_CHECKING:
    from unitprune.analysis import (
        Analysis,
        add_biases,
        analyze,
        apply_plan,
        plan_removal,
        remove_masked,
        remove_units,
    )
    from unitprune.finetuning import finetune
    from unitprune.graph.groups.flow import Flow
    from unitprune.graph.groups.rules import rule
    from unitprune.graph.surgery.plan import Plan
    from unitprune.methods.allocation.problem import (
        AllocationProblem,
        register_allocation,
    )
    from unitprune.methods.masks import masks
    from unitprune.methods.repair.registry import Consumer, register_repair
    from unitprune.methods.scoring.registry import register_scorer
    from unitprune.methods.scoring.unit_stats import UnitStats
    from unitprune.oneshot.call import prune
    from unitprune.oneshot.result import Result
    from unitprune.oneshot.tradeoffs import Tradeoff, tradeoff
    from unitprune.pruner import UnitPruner
    from unitprune.scores import oracle_correlations, unit_scores
    from unitprune.training.regularizers import GroupLasso, NetworkSlimming

__all__ = [
    "AllocationProblem",
    "Analysis",
    "Consumer",
    "Flow",
    "GroupLasso",
    "NetworkSlimming",
    "Plan",
    "Result",
    "Tradeoff",
    "UnitPruner",
    "UnitStats",
    "add_biases",
    "analyze",
    "apply_plan",
    "finetune",
    "masks",
    "oracle_correlations",
    "plan_removal",
    "prune",
    "register_allocation",
    "register_repair",
    "register_scorer",
    "remove_masked",
    "remove_units",
    "rule",
    "tradeoff",
    "unit_scores",
]

_HOMES = {
    "Analysis": "analysis",
    "Flow": "graph.groups.flow",
    "Plan": "graph.surgery.plan",
    "Result": "oneshot.result",
    "UnitPruner": "pruner",
    "UnitStats": "methods.scoring.unit_stats",
    "AllocationProblem": "methods.allocation.problem",
    "register_allocation": "methods.allocation.problem",
    "Tradeoff": "oneshot.tradeoffs",
    "tradeoff": "oneshot.tradeoffs",
    "Consumer": "methods.repair.registry",
    "register_repair": "methods.repair.registry",
    "add_biases": "analysis",
    "analyze": "analysis",
    "apply_plan": "analysis",
    "finetune": "finetuning",
    "masks": "methods.masks",
    "plan_removal": "analysis",
    "prune": "oneshot.call",
    "register_scorer": "methods.scoring.registry",
    "remove_masked": "analysis",
    "remove_units": "analysis",
    "rule": "graph.groups.rules",
    "unit_scores": "scores",
    "oracle_correlations": "scores",
    "GroupLasso": "training.regularizers",
    "NetworkSlimming": "training.regularizers",
}

__getattr__ = lazy.attributes(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
