"""`create_config`: a recipe from per-layer sparsities and learning-rate settings."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from unitprune.recipes.manager import ScheduledModifierManager
from unitprune.recipes.modifiers.base import Modifier
from unitprune.recipes.modifiers.pruning_modifiers import GMPruningModifier
from unitprune.recipes.modifiers.rate_modifiers import (
    LearningRateModifier,
    SetLearningRateModifier,
)
from unitprune.recipes.modifiers.training_modifiers import (
    EpochRangeModifier,
    TrainableParamsModifier,
)
from unitprune.recipes.runtime import selectors
from unitprune.utils import checks

_FRAMEWORKS = ("keras", "tensorflow", "pytorch")
_CLASSES = {
    "step": "StepLR",
    "multi_step": "MultiStepLR",
    "exponential": "ExponentialLR",
}
_INIT_SPARSITY = 0.05


@dataclasses.dataclass(frozen=True)
class Project:
    """A model's prunable weights: for each node's id, its weight's name."""

    weights: Mapping[str, str]

    @classmethod
    def from_model(cls, model: keras.Model) -> "Project":
        """The kernels of a model, each under its layer's name and under its own."""
        kernels = [p.name for p in selectors.parameters(model) if p.prunable]
        layers = [name.split("/")[-2:][0] for name in kernels]
        unique = {
            x: k for x, k in zip(layers, kernels, strict=True) if layers.count(x) == 1
        }
        return cls({**unique, **{name: name for name in kernels}})

    def weight(self, node: str) -> str:
        """The name of a node's weight."""
        checks.choice("prunable node", node, self.weights)
        return self.weights[node]


@dataclasses.dataclass(frozen=True)
class Pruning:
    """Gradual pruning of some nodes, each to its sparsity. None leaves a node out."""

    nodes: Mapping[str, float | None]
    start_epoch: float | None = None
    end_epoch: float | None = None
    update_frequency: float | None = None
    mask_type: Any = None


@dataclasses.dataclass(frozen=True)
class LearningRate:
    """A rate of `clazz` "set", "step", "multi_step" or "exponential", with `args`."""

    clazz: str
    init_lr: float
    start_epoch: float | None = None
    end_epoch: float | None = None
    args: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Trainable:
    """Whether each of some nodes trains."""

    nodes: Mapping[str, bool]
    start_epoch: float | None = None
    end_epoch: float | None = None


@dataclasses.dataclass(frozen=True)
class Optimization:
    """All that a recipe should do."""

    start_epoch: float | None = None
    end_epoch: float | None = None
    pruning: Sequence[Pruning] = ()
    lr_mods: Sequence[LearningRate] = ()
    trainable: Sequence[Trainable] = ()


def create_config(
    project: Project | keras.Model, optim: Optimization, framework: str = "keras"
) -> str:
    """The text of a recipe.

    Args:
        project: The model, or its prunable weights.
        optim: What to do.
        framework: "keras", "tensorflow" or "pytorch". The text is the same for all.
    """
    checks.choice("framework", framework, _FRAMEWORKS)
    if isinstance(project, keras.Model):
        project = Project.from_model(project)
    return str(ScheduledModifierManager(list(_modifiers(project, optim))))


def _modifiers(project: Project, optim: Optimization) -> Iterator[Modifier]:
    yield EpochRangeModifier(**_epochs(optim))
    for pruning in optim.pruning:
        for sparsity, params in _by_value(project, pruning.nodes).items():
            yield GMPruningModifier(
                init_sparsity=_INIT_SPARSITY,
                final_sparsity=sparsity,
                params=params,
                update_frequency=pruning.update_frequency or -1,
                mask_type=pruning.mask_type or "unstructured",
                **_epochs(pruning),
            )
    for rate in optim.lr_mods:
        checks.choice("clazz", rate.clazz, ("set", *_CLASSES))
        if rate.clazz == "set":
            yield SetLearningRateModifier(learning_rate=rate.init_lr, **_epochs(rate))
        else:
            yield LearningRateModifier(
                lr_class=_CLASSES[rate.clazz],
                lr_kwargs=dict(rate.args),
                init_lr=rate.init_lr,
                **_epochs(rate),
            )
    for entry in optim.trainable:
        for flag, params in _by_value(project, entry.nodes).items():
            yield TrainableParamsModifier(
                params=params, trainable=flag, **_epochs(entry)
            )


def _epochs(entry: Any) -> dict[str, Any]:
    given = {name: getattr(entry, name) for name in ("start_epoch", "end_epoch")}
    return {name: -1 if value is None else value for name, value in given.items()}


def _by_value(project: Project, nodes: Mapping[str, Any]) -> dict[Any, list[str]]:
    found: dict[Any, list[str]] = {}
    for node, value in nodes.items():
        weight = project.weight(node)
        if value is not None:
            found.setdefault(value, []).append(weight)
    return found
