"""What a training run needs in order to follow a recipe."""

import pathlib
from typing import TYPE_CHECKING, Any

import keras

from unitprune.experiments.common import provenance
from unitprune.experiments.common.setup import Setup
from unitprune.experiments.common.store import RECIPE
from unitprune.models import model_load
from unitprune.training.hooks import Hook
from unitprune.training.summaries import Summaries
from unitprune.utils import files

if TYPE_CHECKING:
    from unitprune.recipes import Modifier, ScheduledModifierManager


class RunRecipe:
    """A run's recipe, if it has one. See `train_model` for the arguments."""

    def __init__(
        self,
        recipe: files.PathLike | None,
        variables: Any,
        teacher: files.PathLike | None,
    ) -> None:
        self._manager: ScheduledModifierManager | None = None
        self._modifiers: list[Modifier] = []
        self._teacher: keras.Model | None = None
        if recipe is None:
            if variables or teacher:
                raise ValueError("`recipe_variables` and `teacher` need a `recipe`.")
            return
        from unitprune import recipes  # A run without a recipe starts sooner.

        self._manager = recipes.ScheduledModifierManager.from_yaml(recipe, variables)
        self._modifiers = self._manager.modifiers
        if teacher is not None:
            self._teacher = model_load.Stored.find(teacher).narrowest()

    @property
    def sets_rate(self) -> bool:
        """Whether the recipe sets the learning rate."""
        return any(hasattr(each, "learning_rate_at") for each in self._modifiers)

    def epochs(self, usual: int) -> int:
        """The recipe's length, if it has one."""
        return (self._manager.max_epochs if self._manager else None) or usual

    def prepare(self, setup: Setup) -> Setup:
        """The setup, with the biases that the recipe's repairs need."""
        repairs = {getattr(each, "repair", None) for each in self._modifiers}
        if repairs - {None, "none"}:
            return setup.with_biases(g for g in setup.structure.groups if g.maskable)
        return setup

    def settings(self) -> dict[str, Any]:
        """What a resumed run must repeat."""
        if self._manager is None:
            return {}
        teacher = None if self._teacher is None else provenance.weights(self._teacher)
        return {
            "the recipe": files.digest([str(self._manager)]),
            "the teacher": teacher,
        }

    def hooks(
        self, setup: Setup, folder: pathlib.Path, summaries: Summaries
    ) -> list[Hook]:
        """The recipe's hook, set up on the setup's compiled model."""
        if self._manager is None:
            return []
        from unitprune.recipes.runtime.logs import Log

        callback = self._manager.callback(
            steps_per_epoch=setup.datasets.steps_per_epoch,
            data=setup.examples["subset_val"],
            teacher=self._teacher,
            log_dir=Log(folder, summaries),
            seed=setup.datasets.sampling.seed,
        )
        callback.setup(setup.model)
        self._manager.save(folder / RECIPE)
        return [callback]
