"""What a modifier or a sparsity algorithm becomes once it has a model."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from unitprune.graph.groups import discovery
from unitprune.graph.groups.structure import Group, Structure
from unitprune.inputs.examples import Examples
from unitprune.methods.statistics.activations import Collector
from unitprune.recipes.runtime import selectors
from unitprune.recipes.runtime.logs import Log
from unitprune.recipes.runtime.schedules import Timing


@dataclasses.dataclass(eq=False)
class Context:
    """One model, with all that its schedule may need.

    Attributes:
        model: The model.
        steps_per_epoch: None for one-shot use, and for schedules in steps.
        log: Where to write.
        data: Examples for scorers and repairs.
        teacher: The model to distil from.
        seed: For random scores.
        masked_by: For each group, the units that each target masks. The key None has
            those that were masked before.
    """

    model: keras.Model
    steps_per_epoch: int | None
    log: Log
    data: Any = None
    teacher: keras.Model | None = None
    seed: int = 8
    masked_by: dict[Group, dict[Any, np.ndarray]] = dataclasses.field(
        default_factory=dict
    )

    @functools.cached_property
    def parameters(self) -> list[selectors.Parameter]:
        """The model's parameters."""
        return selectors.parameters(self.model)

    @functools.cached_property
    def collector(self) -> Collector:
        """Measures the model. Without `data`, it knows only the structure."""
        structure, examples = discovery.open_model(self.model, self.data)
        return Collector(structure, examples or _NoExamples(self.model, ()))

    @property
    def structure(self) -> Structure:
        """The model's groups."""
        return self.collector.structure

    def epoch(self, step: int) -> float:
        """The epoch after so many steps."""
        return step / (self.steps_per_epoch or 1)


class _NoExamples(Examples):
    def batches(self) -> Any:
        raise ValueError("its scorer or repair needs examples. Pass them as `data=`.")


@dataclasses.dataclass(eq=False)
class Action:
    """Something to do at certain steps.

    Attributes:
        timing: When.
        update: Does it, given the step.
        persistent: Whether what it did is in the weights or on the disk. If not, a
            resumed run repeats its last update.
        ends_early: Whether its last update comes right after the step before, so that
            it is not lost where training ends there.
        last_due: The step at which its last update was due.
    """

    timing: Timing
    update: Callable[[int], None]
    persistent: bool = False
    ends_early: bool = False
    last_due: int | None = None

    def begin(self) -> None:
        """Called when a `fit` starts."""

    def after_step(self) -> None:
        """Called after each step."""

    def conclude(self) -> str | None:
        """Called when a `fit` ends. Returns a warning, if one is due."""
        return None

    def get_state(self) -> dict[str, np.ndarray]:
        """What a resumed run needs, apart from weights and masks."""
        return {}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Takes back what `get_state` gave."""
