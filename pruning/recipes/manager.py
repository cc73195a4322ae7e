"""A recipe as an object: read it, write it, apply it at once, or train with it."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from unitprune import backend
from unitprune.recipes.format import document, reading
from unitprune.recipes.format.document import RecipeError
from unitprune.recipes.format.reading import TOP
from unitprune.recipes.modifiers import base
from unitprune.recipes.modifiers.base import Modifier
from unitprune.recipes.modifiers.pruning_modifiers import PRUNING_MODIFIERS
from unitprune.recipes.runtime.action import Action, Context
from unitprune.recipes.runtime.callback import ScheduledCallback
from unitprune.recipes.runtime.logs import Log
from unitprune.utils import checks, files

_VERSION = "1.1.0"


class ScheduledModifierManager:
    """A recipe.

    Args:
        modifiers: A list, or a list for each stage by its name.

    Attributes:
        stages: The modifiers of each stage. Those in no stage have the name "".
    """

    def __init__(
        self, modifiers: Sequence[Modifier] | Mapping[str, Sequence[Modifier]]
    ) -> None:
        stages = modifiers if isinstance(modifiers, Mapping) else {TOP: modifiers}
        for listed in stages.values() or [None]:
            if not listed or not all(isinstance(each, Modifier) for each in listed):
                raise RecipeError(
                    f"A recipe needs a list of modifiers, got {listed!r:.80}. "
                    "`ScheduledModifierManager.from_yaml` reads text and files."
                )
        self.stages = {
            name: sorted(listed, key=lambda each: each.order)
            for name, listed in stages.items()
        }

    @classmethod
    def from_yaml(
        cls, recipe: files.PathLike, recipe_variables: reading.Overrides = None
    ) -> "ScheduledModifierManager":
        """Reads a recipe. That never runs code from it.

        Args:
            recipe: YAML text, a .yaml file, or a .md file with front matter.
            recipe_variables: Overrides of its variables: a dict, JSON or `a=1,b=2`.
        """
        stages = reading.read(recipe, recipe_variables)
        return cls({name: list(map(base.build, x)) for name, x in stages.items()})

    @classmethod
    def compose_staged(
        cls, base: Any, additional: Any, keep_original_epochs: bool = False
    ) -> "ScheduledModifierManager":
        """One recipe that runs `additional` after `base`: managers, text or files."""
        first, second = (
            x if isinstance(x, cls) else cls.from_yaml(x) for x in (base, additional)
        )
        shift = first.max_epochs or 0
        stages: dict[str, list[Modifier]] = {}
        for is_first, manager in ((True, first), (False, second)):
            for name, listed in manager.stages.items():
                if (name := name or f"stage_{len(stages)}") in stages:
                    raise RecipeError(
                        f"Both recipes have a stage {name!r}. Rename one."
                    )
                if not keep_original_epochs:
                    listed = [
                        x.closed(shift) if is_first else x.shifted(shift)
                        for x in listed
                    ]
                stages[name] = listed
        return cls(stages)

    @property
    def modifiers(self) -> list[Modifier]:
        """All modifiers, in the order in which they update."""
        listed = [each for stage in self.stages.values() for each in stage]
        return sorted(listed, key=lambda each: each.order)

    @property
    def max_epochs(self) -> int | None:
        """The last start or end, rounded up. None if no modifier has either."""
        last = max(max(each.start_epoch, each.end_epoch) for each in self.modifiers)
        return None if last < 0 else math.ceil(last)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, ScheduledModifierManager) and self.stages == other.stages
        )

    def __str__(self) -> str:
        blocks = [f"version: {_VERSION}"]
        for name, listed in self.stages.items():
            lines = [_key(f"{name}_modifiers" if name else "modifiers")]
            lines += [textwrap.indent(f"- {each}", "  ") for each in listed]
            block = "\n".join(lines)
            blocks.append(
                f"{_key(name)}\n{textwrap.indent(block, '  ')}" if name else block
            )
        return "\n\n".join(blocks) + "\n"

    def save(self, path: files.PathLike) -> None:
        """Writes the recipe as YAML, with its variables worked out."""
        files.write(path, str(self))

    @backend.library_call()
    def apply(self, model: keras.Model, data: Any = None, seed: int = 8) -> keras.Model:
        """Prunes a model in place, at once, to the final sparsities, and returns it.

        Args:
            model: A built model.
            data: Examples, for a scorer or repair that needs them.
            seed: For `rand`.
        """
        context = Context(model, None, Log(None), data, seed=seed)
        pruning = [x for x in self.modifiers if isinstance(x, PRUNING_MODIFIERS)]
        # All are bound first, so that a fault in one leaves the weights as they are.
        for action in [each.bind(context) for each in pruning]:
            timing = action.timing
            action.update(timing.start if timing.end is None else timing.end)
        return model

    def callback(self, **options: Any) -> "RecipeCallback":
        """The callback that follows this recipe in `fit`. See `RecipeCallback`."""
        return RecipeCallback(self, **options)


def _key(name: str) -> str:
    return document.dump({name: 0}).removesuffix(" 0\n")


class RecipeCallback(ScheduledCallback):
    """Follows a recipe while a model trains.

    Args:
        recipe: A manager, YAML text or a file.
        steps_per_epoch: Needed only where `fit` does not know it.
        data: Examples, for a scorer or repair that needs them.
        teacher: The model that `DistillationModifier` follows.
        log_dir: A folder for TensorBoard's files and `sparsification.log`.
        seed: For `rand`.
        disable_strict_checkpoint_loading: Whether a state with no masks may load.
    """

    def __init__(
        self,
        recipe: ScheduledModifierManager | files.PathLike,
        steps_per_epoch: int | None = None,
        data: Any = None,
        teacher: keras.Model | None = None,
        log_dir: files.PathLike | Log | None = None,
        seed: int = 8,
        disable_strict_checkpoint_loading: bool = False,
    ) -> None:
        super().__init__(steps_per_epoch, not disable_strict_checkpoint_loading)
        checks.seed(seed)
        if not isinstance(recipe, ScheduledModifierManager):
            recipe = ScheduledModifierManager.from_yaml(recipe)
        self.manager = recipe
        self._data, self._teacher, self._seed = data, teacher, seed
        self._log = log_dir if isinstance(log_dir, Log) else Log(log_dir)

    def _bind(self, model: keras.Model) -> tuple[Context, Sequence[Action]]:
        if not self._epoch_steps or self._epoch_steps < 0:
            raise ValueError(
                "A recipe counts in epochs, and the dataset's length is unknown. Pass "
                "`steps_per_epoch` to `fit` or to the callback."
            )
        if not model.compiled:
            raise ValueError("A recipe sets up the optimizer: compile the model first.")
        context = Context(
            model, self._epoch_steps, self._log, self._data, self._teacher, self._seed
        )
        actions = [modifier.bind(context) for modifier in self.manager.modifiers]
        return context, [action for action in actions if action is not None]
