"""The built-in allocations."""

import itertools
from collections.abc import Sequence

import numpy as np

from unitprune.methods.allocation.problem import ALLOCATIONS, AllocationProblem, Choice

# A budget counts as met when the cost is this close below it.
TOLERANCE = 0.02
# The price of a cost is bisected over this many decades, to this ratio.
_DECADES, _PRICE_PRECISION = 14, 1.02
# Coming close to the budget may multiply the error by this much, and no more.
_FILLING_MAY_COST = 1.5
_MOST_SWEEPS, _MOST_EXCHANGES = 5, 32


def measured(problem: AllocationProblem) -> Choice:
    """The least error in all, by one price of error for a unit of cost.

    At a given price each decision takes its best option, in turns (Lagrangian
    relaxation). Unlike a step-by-step search, that crosses the jump from a whole layer
    to its split. The price is bisected, and single moves then fill the budget.
    """
    search = _Search(problem, problem.errors)
    over, under = problem.unchanged(), problem.cheapest()
    if problem.cost(over) <= problem.limit:
        return over
    usual = (search.error(under) or 1) / problem.limit
    low, high = usual * 10.0**-_DECADES, usual * 10.0 ** (_DECADES / 2)
    while high > _PRICE_PRECISION * low:
        price = np.sqrt(low * high)
        choice = search.best_at(price)
        if problem.cost(choice) > problem.limit:
            low, over = price, choice
        else:
            high, under = price, choice
    return search.finish([under, search.cut_down(over) or under])


def uniform(problem: AllocationProblem) -> Choice:
    """Removes the same share of every group."""
    shares = [1 - each.sizes / each.sizes[-1] for each in problem.decisions]
    return _in_order(problem, shares)


def lowest_scores(problem: AllocationProblem) -> Choice:
    """Removes the units with the lowest scores of all groups."""
    return _in_order(problem, problem.scores)


ALLOCATIONS.update({"measured": measured, "uniform": uniform, "global": lowest_scores})
# These order units, and know nothing of splits or blocks.
WIDTH_ONLY = ("uniform", "global")


def _in_order(problem: AllocationProblem, priorities: Sequence[np.ndarray]) -> Choice:
    """Takes the step with the lowest priority, whatever it saves, again and again."""
    choice = problem.unchanged()
    cost = problem.cost(choice)
    while cost > problem.limit and any(choice):
        steps = zip(priorities, choice, strict=True)
        index = int(
            np.argmin([x[option - 1] if option else np.inf for x, option in steps])
        )
        cost += problem.cost_changes(choice, index)[choice[index] - 1]
        choice[index] -= 1
    return _Search(problem, priorities, ranks_only=True).finish([choice])


class _Search:
    """Moves from choice to choice, one decision at a time.

    Args:
        problem: The problem.
        errors: For each decision, the error of each option.
        ranks_only: Whether the errors only say which step comes next.
    """

    def __init__(
        self,
        problem: AllocationProblem,
        errors: Sequence[np.ndarray],
        ranks_only: bool = False,
    ) -> None:
        self._problem, self._errors, self._ranks_only = problem, errors, ranks_only
        self._inside: dict[int, list[int]] = {}
        for index, block in problem.enclosing.items():
            self._inside.setdefault(block, []).append(index)

    def _live(self, choice: Choice) -> list[int]:
        """The decisions that no dropped block has voided."""
        enclosing = self._problem.enclosing
        return [
            i for i in range(len(choice)) if i not in enclosing or choice[enclosing[i]]
        ]

    def error(self, choice: Choice) -> float:
        return float(sum(self._errors[i][choice[i]] for i in self._live(choice)))

    def _changes(self, choice: Choice, index: int) -> tuple[np.ndarray, np.ndarray]:
        """The changes of cost and error for each option of one decision."""
        errors = self._errors[index]
        if index in self._inside:  # A block that stays has the errors inside it.
            inside = sum(self._errors[i][choice[i]] for i in self._inside[index])
            errors = errors + np.array([0, inside])
        return self._problem.cost_changes(choice, index), errors - errors[choice[index]]

    def best_at(self, price: float) -> list[int]:
        """A choice that no single move improves, at this price of error for cost."""
        choice = self._problem.unchanged()
        for _ in range(_MOST_SWEEPS):
            before = list(choice)
            for index in range(len(choice)):
                # What is inside a dropped block stays ready for its return.
                context = list(choice)
                if index in self._problem.enclosing:
                    context[self._problem.enclosing[index]] = 1
                costs, errors = self._changes(context, index)
                choice[index] = int(np.argmin(errors + price * costs))
            if choice == before:
                break
        return choice

    def cut_down(self, start: Choice) -> list[int] | None:
        """Makes the moves with the least error for the cost that must still go."""
        choice = list(start)
        while (excess := self._problem.cost(choice) - self._problem.limit) > 0:
            moves = []
            for index in self._live(choice):
                costs, errors = self._changes(choice, index)
                for option in np.flatnonzero(costs < 0).tolist():
                    price = errors[option] / min(-costs[option], excess)
                    moves.append((price, max(costs[option], -excess), -option, index))
            if not moves:
                return None
            *_, option, index = min(moves)
            choice[index] = -option
        return choice

    def _refill(self, start: Choice, but: int | None = None) -> list[int]:
        """Spends what is left of the budget on the most useful moves."""
        choice = list(start)
        while True:
            room, moves = self._problem.limit - self._problem.cost(choice), []
            for index in self._live(choice):
                costs, errors = self._changes(choice, index)
                options = np.arange(len(costs))
                is_useful = (options > choice[index]) & (costs <= room)
                is_useful &= (
                    options == choice[index] + 1 if self._ranks_only else errors <= 0
                )
                if index != but and is_useful.any():
                    gains = np.where(
                        is_useful, -errors / np.maximum(costs, 1e-12), -np.inf
                    )
                    best = len(gains) - 1 - int(np.argmax(gains[::-1]))
                    moves.append((gains[best], -index, best))
            if not moves:
                return choice
            _, index, option = max(moves)
            choice[-index] = option

    def finish(self, starts: Sequence[Choice]) -> list[int]:
        """The best of some choices within the limit, once each has been refilled.

        Where options are coarse, one decision gives way so that others fill the budget.
        """
        found = list(map(self._refill, starts))
        if not self._is_met(best := self._best(found)):
            for index in self._live(best):
                lower = range(best[index] - 1, -1, -1)
                for option in itertools.islice(lower, _MOST_EXCHANGES):
                    smaller = [*best[:index], option, *best[index + 1 :]]
                    if self._problem.cost(smaller) <= self._problem.limit:
                        found.append(self._refill(smaller, but=index))
        return self._best(found)

    def _is_met(self, choice: Choice) -> bool:
        return self._problem.cost(choice) >= (1 - TOLERANCE) * self._problem.limit

    def _best(self, choices: Sequence[list[int]]) -> list[int]:
        """The least error among those that fill the budget, unless it is far worse."""
        least = min(choices, key=self.error)
        if self._ranks_only:
            most_cost = max(map(self._problem.cost, choices))
            met = [
                x
                for x in choices
                if self._is_met(x) or self._problem.cost(x) == most_cost
            ]
        else:
            most_error = _FILLING_MAY_COST * self.error(least)
            met = [
                x for x in choices if self._is_met(x) and self.error(x) <= most_error
            ]
        return min(met, key=self.error, default=least)
