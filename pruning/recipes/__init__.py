"""Gradual pruning while a model trains: recipes, and the sparsity callbacks."""

from unitprune.recipes.config import (
    LearningRate,
    Optimization,
    Project,
    Pruning,
    Trainable,
    create_config,
)
from unitprune.recipes.manager import RecipeCallback, ScheduledModifierManager
from unitprune.recipes.modifiers.base import Modifier
from unitprune.recipes.modifiers.logging_modifier import SparsificationLoggingModifier
from unitprune.recipes.modifiers.pruning_modifiers import (
    ConstantPruningModifier,
    GlobalMagnitudePruningModifier,
    GMPruningModifier,
    MagnitudePruningModifier,
    StructuredPruningModifier,
)
from unitprune.recipes.modifiers.rate_modifiers import (
    LearningRateFunctionModifier,
    LearningRateModifier,
    SetLearningRateModifier,
    SetWeightDecayModifier,
)
from unitprune.recipes.modifiers.training_modifiers import (
    DistillationModifier,
    EpochRangeModifier,
    TrainableParamsModifier,
)
from unitprune.recipes.runtime.schedules import Gradual
from unitprune.recipes.sparsity import GMP, LogSparsity, SparsityCallback, Static

__all__ = [
    "GMP",
    "ConstantPruningModifier",
    "DistillationModifier",
    "EpochRangeModifier",
    "GMPruningModifier",
    "GlobalMagnitudePruningModifier",
    "Gradual",
    "LearningRate",
    "LearningRateFunctionModifier",
    "LearningRateModifier",
    "LogSparsity",
    "MagnitudePruningModifier",
    "Modifier",
    "Optimization",
    "Project",
    "Pruning",
    "RecipeCallback",
    "ScheduledModifierManager",
    "SetLearningRateModifier",
    "SetWeightDecayModifier",
    "SparsificationLoggingModifier",
    "SparsityCallback",
    "Static",
    "StructuredPruningModifier",
    "Trainable",
    "TrainableParamsModifier",
    "create_config",
]
