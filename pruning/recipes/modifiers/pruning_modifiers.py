"""The modifiers that mask weights."""

import math
from typing import Annotated, Any, Literal, Self

import pydantic

from unitprune.methods.repair import registry as repairs
from unitprune.methods.scoring import registry
from unitprune.recipes.modifiers.base import (
    Epoch,
    LowerCase,
    Modifier,
    Number,
    Params,
    Share,
)
from unitprune.recipes.runtime import filters, selectors, targets
from unitprune.recipes.runtime.action import Context
from unitprune.recipes.runtime.patterns import Pattern, read_mask_type
from unitprune.recipes.runtime.schedules import Gradual
from unitprune.recipes.runtime.selectors import Parameter
from unitprune.recipes.runtime.sparsifier import Pruning, Sparsifier
from unitprune.utils.names import listed

FROM_PARAM = "__FROM_PARAM__"
Sparsity = Annotated[Number, pydantic.Field(gt=0, lt=1)]
MaskType = Annotated[str | list[int], pydantic.BeforeValidator(read_mask_type)]


class _Magnitude(Modifier):
    init_sparsity: Share | Literal["__FROM_PARAM__"]
    final_sparsity: Sparsity | dict[Sparsity, Params]
    start_epoch: Epoch
    end_epoch: Epoch
    update_frequency: Epoch
    params: Params
    leave_enabled: bool = True
    inter_func: Annotated[Literal["linear", "cubic", "inverse_cubic"], LowerCase] = (
        "cubic"
    )
    mask_type: MaskType = "unstructured"
    scorer: str | None = None
    repair: Annotated[str | None, LowerCase] = None

    @pydantic.model_validator(mode="after")
    def _check_pruning(self) -> Self:
        by_map = isinstance(self.final_sparsity, dict)
        if by_map and (self.params or not self.final_sparsity or self._is_global):
            raise ValueError(
                "a map as `final_sparsity` needs at least one entry, `params: []` and "
                "no global sparsity"
            )
        if self._is_global and (
            self.init_sparsity == FROM_PARAM or self._pattern.n_of_m
        ):
            raise ValueError(
                f"global sparsity cannot go with {FROM_PARAM} or N:M masks"
            )
        if (self.scorer or self.repair) and self.mask_type != "filter":
            raise ValueError(
                "`scorer` and `repair` work on units: set `mask_type: filter`"
            )
        if self.scorer:
            registry.find_scorer(self.scorer)
        for final in self._finals:
            self._pattern.check_level(final)
        return self

    @property
    def _is_global(self) -> bool:
        return False

    @property
    def _pattern(self) -> Pattern:
        return Pattern(self.mask_type)

    @property
    def _finals(self) -> dict[float, Any]:
        """Each final sparsity, with its selectors."""
        if isinstance(self.final_sparsity, dict):
            return self.final_sparsity
        return {self.final_sparsity: self.params or selectors.ALL_PRUNABLE}

    def sparsity_at(
        self, epoch: float, init: float | None = None, final: float | None = None
    ) -> float:
        """The target of an update. Give `init` or `final` where they vary by tensor."""
        ends: Any = (
            self.init_sparsity if init is None else init,
            self.final_sparsity if final is None else final,
        )
        return Gradual(*ends, self.start, self.end_epoch, self.inter_func)(epoch)  # type: ignore[call-arg]

    def bind(self, context: Context) -> Pruning:
        with self.locating_errors("end_epoch"):
            if self.end_epoch < 0:
                raise ValueError("gradual pruning needs an `end_epoch`, not -1.")
        timing = self._timing(context, self.update_frequency)
        with self.locating_errors("mask_type"):
            if context.steps_per_epoch and self.init_sparsity != FROM_PARAM:
                second = timing.start + (timing.every or 1)
                for step in (timing.start, second):
                    for final in self._finals:
                        level = self.sparsity_at(context.epoch(step), final=final)
                        self._pattern.check_level(level)
        with self.locating_errors("params" if self.params else "final_sparsity"):
            found = self._targets(context)
        with self.locating_errors("scorer" if self.scorer else "repair"):
            repair = repairs.repair_name(self.repair or "none")
            sparsifier = Sparsifier(
                context, found, self._is_global, self.scorer, repair
            )

        def update(step: int) -> None:
            if not action.starts:
                action.starts = self._starts(sparsifier)
            epoch = math.inf if timing.is_over(step) else context.epoch(step)
            pairs = zip(action.starts, found, strict=True)
            sparsifier.prune([self.sparsity_at(epoch, x, t.final) for x, t in pairs])
            action.log(step)
            if timing.is_over(step) and not self.leave_enabled:
                action.release()

        action = Pruning(self.title(), sparsifier, timing, update)
        return action

    def _starts(self, sparsifier: Sparsifier) -> list[float]:
        if isinstance(self.init_sparsity, str):
            return [float(zeros.mean()) for zeros in sparsifier.zeros()]
        return [self.init_sparsity] * len(sparsifier.targets)

    def _targets(self, context: Context) -> list[targets.Target]:
        chosen: dict[Parameter, float] = {}
        named: set[Parameter] = set()
        for final, params in self._finals.items():
            for parameter in self._select(context, params):
                chosen.setdefault(parameter, final)
            names = list(filter(selectors.is_name, listed(params)))
            named.update(selectors.select(context.parameters, names))
        if self.mask_type == "filter":
            found = filters.filter_targets(context.structure, chosen, named)
        else:
            found = targets.ungrouped_targets(chosen, self._pattern, named)
        if not found:
            raise ValueError(f"it selects no parameter that {self.mask_type} can mask.")
        return found

    def _select(self, context: Context, params: Params) -> list[Parameter]:
        """For `filter`, recurrent layers count as prunable, since they can shrink."""
        among, entries = context.parameters, listed(params)
        rest = [entry for entry in entries if entry.upper() != selectors.ALL_PRUNABLE]
        if self.mask_type != "filter" or rest == entries:
            return selectors.select(among, entries)
        more = {
            *filters.producers(context.structure, among),
            *selectors.select(among, rest),
        }
        return [p for p in among if p.prunable or p in more]


class MagnitudePruningModifier(_Magnitude):
    """Raises each tensor's sparsity on a schedule, by the size of its weights."""


class GlobalMagnitudePruningModifier(_Magnitude):
    """Like `MagnitudePruningModifier`, but ranks all tensors' weights together."""

    @property
    def _is_global(self) -> bool:
        return True


class GMPruningModifier(_Magnitude):
    """Gradual magnitude pruning, by tensor or with `global_sparsity`."""

    global_sparsity: bool = False
    phased: Literal[False] = False
    score_type: Annotated[Literal["magnitude"], LowerCase] = "magnitude"

    @property
    def _is_global(self) -> bool:
        return self.global_sparsity


class StructuredPruningModifier(_Magnitude):
    """Prunes whole filters or input channels. Each of `param_groups` shares a mask."""

    params: Params = selectors.ALL_PRUNABLE
    mask_type: Annotated[Literal["filter", "channel"], LowerCase] = "filter"
    param_groups: list[list[str]] | None = None

    @pydantic.field_validator("param_groups")
    @classmethod
    def _check_repeats(cls, groups: list[list[str]] | None) -> Any:
        names = [name for group in groups or () for name in group]
        if len(set(names)) < len(names):
            raise ValueError("a name may be in one group only, once")
        return groups

    def _targets(self, context: Context) -> list[targets.Target]:
        found = super()._targets(context)
        pruned = {parameter for target in found for parameter in target.parameters}

        def members(entry: str) -> list[Parameter]:
            meant = selectors.select(context.parameters, entry)
            if pruned.isdisjoint(meant):
                raise ValueError(
                    f"{entry!r} matches nothing that this modifier prunes."
                )
            return [parameter for parameter in meant if parameter in pruned]

        with self.locating_errors("param_groups"):
            sharing = [
                {p for entry in names for p in members(entry)}
                for names in self.param_groups or ()
                if names
            ]
            listed = [parameter for group in sharing for parameter in group]
            if len(set(listed)) < len(listed):
                raise ValueError("a parameter may be in one of `param_groups` only.")
            return targets.joined(found, sharing)


class ConstantPruningModifier(Modifier):
    """Holds the weights that are zero at its start at zero, until its end."""

    params: Params
    update_frequency: Epoch = -1.0

    def bind(self, context: Context) -> Pruning:
        with self.locating_errors("params"):
            chosen = selectors.select(
                context.parameters, self.params or selectors.ALL_PRUNABLE
            )
            found = targets.ungrouped_targets(
                dict.fromkeys(chosen, math.nan), Pattern("unstructured")
            )
        sparsifier, timing = Sparsifier(context, found), self._timing(context, None)

        def update(step: int) -> None:
            if timing.is_over(step):
                return action.release()
            sparsifier.assign(sparsifier.zeros())
            action.log(step)

        action = Pruning(self.title(), sparsifier, timing, update)
        return action


PRUNING_MODIFIERS = (_Magnitude, ConstantPruningModifier)
