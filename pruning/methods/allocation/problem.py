"""What an allocation is given, and the registry of allocations."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from unitprune.methods.allocation.cost_model import Costs
from unitprune.methods.allocation.decisions import Decision
from unitprune.utils.registries import Registry

# The index of one option for each decision.
Choice = Sequence[int]
# From a decision to one number for each of its options.
ByOption = Callable[[Decision], np.ndarray]


class AllocationProblem:
    """The argument of an allocation: options that each have a cost and an error.

    Attributes:
        decisions: Each has a `name`, an `edit` and its options' `sizes`.
        limit: The most that a choice may cost.
        enclosing: For each decision inside a block, the index of that block's decision.
    """

    def __init__(
        self,
        decisions: Sequence[Decision],
        cost_model: Costs,
        limit: float,
        enclosing: Mapping[int, int],
        errors: ByOption | None = None,
        scores: ByOption | None = None,
    ) -> None:
        self.decisions, self.limit, self.enclosing = decisions, limit, enclosing
        self._cost_model, self._errors, self._scores = cost_model, errors, scores

    @functools.cached_property
    def errors(self) -> list[np.ndarray]:
        """For each decision, what each option adds to the distance at the output."""
        return self._by_option(self._errors)

    @functools.cached_property
    def scores(self) -> list[np.ndarray]:
        """For each width, the highest score among the units that it removes."""
        return self._by_option(self._scores)

    def _by_option(self, function: ByOption | None) -> list[np.ndarray]:
        zeros = (np.zeros(len(decision.sizes)) for decision in self.decisions)
        return list(map(function, self.decisions) if function else zeros)

    def unchanged(self) -> list[int]:
        """The choice that changes nothing: the last option of each decision."""
        return [len(decision.sizes) - 1 for decision in self.decisions]

    def cheapest(self) -> list[int]:
        """The choice that costs least."""
        choice = [0] * len(self.decisions)
        for index, decision in enumerate(self.decisions):
            # Between very narrow layers, even the lowest rank costs more than none.
            if decision.edit == "rank":
                choice[index] = int(np.argmin(self.cost_changes(choice, index)))
        return choice

    def cost(self, choice: Choice) -> float:
        """What the model costs with a choice."""
        return self._cost_model(self._sizes(choice))

    def cost_changes(self, choice: Choice, index: int) -> np.ndarray:
        """The change in cost if one decision takes each of its options instead."""
        options = self.decisions[index].sizes
        part = self._cost_model.part(self._sizes(choice), index, options)
        return part - part[choice[index]]

    def _sizes(self, choice: Choice) -> list[float]:
        return [
            sizes[option] for sizes, option in zip(self._lists, choice, strict=True)
        ]

    @functools.cached_property
    def _lists(self) -> list[list[float]]:
        return [decision.sizes.tolist() for decision in self.decisions]


Allocation = Callable[[AllocationProblem], Choice]

ALLOCATIONS = Registry[Allocation]("allocation")


def register_allocation(function: Allocation) -> Allocation:
    """Makes an allocation known by its name, in Python and (as `@name` too) in gin.

    The function takes an `AllocationProblem`, and returns the index of one option for
    each of its decisions. That choice must cost at most the problem's limit.
    """
    return ALLOCATIONS.register(function, lambda allocation: allocation)


def solve(name: str, problem: AllocationProblem) -> Choice:
    """Runs an allocation, and checks what it returns."""
    choice: Any = ALLOCATIONS[name](problem)
    most, found = problem.unchanged(), np.asarray(choice)
    is_valid = found.shape == (len(most),) and (not most or found.dtype.kind in "iu")
    if not is_valid or ((found < 0) | (found > most)).any():
        raise ValueError(
            f"Allocation {name!r} must return the index of an option for each of the "
            f"{len(most)} decisions, at most {most}. It gave {choice!r}."
        )
    if problem.cost(choice) > problem.limit:
        raise ValueError(
            f"Allocation {name!r} chose a cost of {problem.cost(choice):,.6g}, above "
            f"the limit of {problem.limit:,.6g}."
        )
    return found.tolist()
