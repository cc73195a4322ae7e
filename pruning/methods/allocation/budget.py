"""What a budget in MACs, parameters or units allows."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np

from unitprune.graph.groups import costs
from unitprune.graph.groups.structure import Group, Structure
from unitprune.graph.surgery.edits import Edits
from unitprune.methods.allocation import cost_model, decisions
from unitprune.methods.allocation.cost_model import Costs
from unitprune.methods.allocation.decisions import Candidates, Cap, Decision
from unitprune.methods.allocation.problem import AllocationProblem, ByOption
from unitprune.utils import checks

# A convolution whose width is not a multiple of 8 runs slower. So small cuts (under
# 25%) go to a multiple of 8, or are skipped. One that was built in multiples of 64
# stays a multiple of 16, which is what AVX-512 computes at once.
_DEEP_ENOUGH, _VECTOR = 0.75, 8
_WIDE, _WIDE_VECTOR = 64, 16
# Narrower groups may take any width, if the usual ones cannot meet a budget.
_ALWAYS_ROUNDED = 128
# A refusal names the costliest layers that stay whole, down to this share.
_MOST_NAMED, _LEAST_NAMED = 3, 0.01


def read_shares(name: str, value: Any) -> list[float]:
    """Checks one share that stays, or a list of them."""
    shares = (
        list(value)
        if isinstance(value, Iterable) and not isinstance(value, str)
        else [value]
    )
    for share in shares or [value]:
        checks.shares(**{name: share})
    return [float(share) for share in shares]


def _is_convolved(structure: Structure, group: Group) -> bool:
    return any(hasattr(node.op, "kernel_size") for node in structure.producers[group])


def _worthwhile(widths: np.ndarray) -> np.ndarray:
    """Without the slight cuts to an odd width, which make a convolution slower."""
    whole = widths[-1]
    if whole % _WIDE == 0:
        is_fast = (widths % _WIDE_VECTOR == 0) | (widths < _WIDE_VECTOR)
    else:
        is_fast = (widths % _VECTOR == 0) | (widths <= _DEEP_ENOUGH * whole)
    return widths[is_fast | (widths == whole)]


class Options:
    """Some decisions, and what each of their options costs.

    Attributes:
        decisions: The decisions.
        cost_model: Their cost.
        finer: More options, for a limit that these cannot come close to. Or None.
    """

    decisions: Sequence[Decision]
    cost_model: Costs
    finer: "Options | None" = None

    def __init__(self, structure: Structure) -> None:
        self._structure = structure

    def limit(self, share: float) -> float:
        """The cost that a share allows."""
        raise NotImplementedError

    def finest(self) -> "Options":
        """The last of the `finer` ones."""
        return self if self.finer is None else self.finer.finest()

    def changed(self, change: Cap) -> Self:
        """The same budget, in which each decision has other options."""
        other = copy.copy(self)
        other.decisions = list(map(change, self.decisions))
        other.finer = self.finer and self.finer.changed(change)
        return other

    def problem(
        self,
        limit: float = math.inf,
        errors: ByOption | None = None,
        scores: ByOption | None = None,
    ) -> AllocationProblem:
        """The choice among them, for an allocation."""
        pairs = decisions.enclosing_blocks(self._structure, self.decisions).items()
        enclosing = {
            i: block for i, block in pairs if len(self.decisions[block].sizes) > 1
        }
        return AllocationProblem(
            self.decisions, self.cost_model, limit, enclosing, errors, scores
        )


# Gives the best of some options, for a share of their cost.
Chooser = Callable[[Options, float], Edits]


class Budget(Options):
    """The options for a budget that is counted.

    Args:
        structure: The model's structure.
        candidates: What may be edited.
        measure: "macs", "params" or "units".
        round_to: Widths and ranks are multiples of this. None chooses by their size.
        whole: What a share is a share of, if not the cost of `structure`.
    """

    def __init__(
        self,
        structure: Structure,
        candidates: Candidates,
        measure: str,
        round_to: int | None,
        whole: float | None = None,
    ) -> None:
        checks.optional_integers(1, round_to=round_to)
        super().__init__(structure)
        self.measure, groups = measure, candidates.groups
        usual = [decisions.allowed_widths(group.width, round_to) for group in groups]
        finest = [
            np.arange(1, x[-1] + 1) if x[-1] < _ALWAYS_ROUNDED else x for x in usual
        ]
        fast = [
            _worthwhile(each) if _is_convolved(structure, group) else each
            for group, each in zip(groups, usual, strict=True)
        ]
        self.decisions = decisions.decisions_for(structure, candidates, usual, round_to)
        self.cost_model = cost_model.counted(structure, self.decisions, measure)
        problem = self.problem()
        self._whole = whole or problem.cost(problem.unchanged())
        self._least = problem.cost(problem.cheapest())
        if round_to is None:
            # From the finest, each set of widths becomes the fallback of the next.
            self.decisions = decisions.decisions_for(
                structure, candidates, finest, None
            )
            for widths in (usual, fast) if measure == "macs" else (usual,):
                self.finer = copy.copy(self)
                self.decisions = decisions.decisions_for(
                    structure, candidates, widths, None
                )

    def changed(self, change: Cap) -> Self:
        other = super().changed(change)
        problem = other.finest().problem()
        other._least = max(self._least, problem.cost(problem.cheapest()))
        return other

    @property
    def least_share(self) -> float:
        """The smallest share that can be reached, rounded up."""
        return (
            math.ceil(1e4 * self._least / self._whole - 1e-6) / 1e4
            if self._whole
            else 1
        )

    def limit(self, share: float) -> float:
        """The cost that a share allows. Refuses one that cannot be reached."""
        # Costs are whole numbers, give or take rounding.
        limit = math.floor(share * round(self._whole) + 1e-6) + 0.5
        if limit < self._least or not self._whole:
            raise ValueError(
                f"`keep_{self.measure}={share:g}` cannot be reached: {self._cause()} "
                "`print(unitprune.analyze(model))` shows what is locked."
            )
        return limit

    def _cause(self) -> str:
        if not self.decisions:
            return (
                "the least is 1, since nothing may be edited. "
                f"{self._whole_layers()}Exclude less, or give a layer that is in the "
                "way a rule with `unitprune.rule`."
            )
        return (
            f"the least is {self.least_share:g}, with all that may be edited at its "
            f"smallest. {self._whole_layers()}Raise the budget, "
            "exclude less, or lower `round_to`."
        )

    def _whole_layers(self) -> str:
        """Sentences on the layers that take much of the measure, and cannot shrink."""
        found = []
        for layer in costs.whole_layers(self._structure):
            amount = {"macs": layer.macs, "params": layer.params}.get(self.measure)
            # With no groups at all, such layers are the cause whatever they cost.
            share = amount / self._whole if amount and self._whole else 0
            if share >= _LEAST_NAMED or not self.decisions:
                found.append((share, layer))
        found.sort(key=lambda pair: -pair[0])
        what = "MACs" if self.measure == "macs" else "parameters"
        sentences = [
            f"{layer} It has {share:.1%} of the {what}. " if share else f"{layer} "
            for share, layer in found[:_MOST_NAMED]
        ]
        if more := len(found[_MOST_NAMED:]):
            sentences.append(f"{more} more layer(s) stay whole. ")
        return "".join(sentences)
