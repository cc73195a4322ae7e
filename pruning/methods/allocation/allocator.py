"""From error curves and a budget to the width of each group."""

import itertools
from collections.abc import Sequence
from typing import Protocol

import numpy as np

# A budget counts as met when the cost is this close below it.
TOLERANCE = 0.02


class Cost(Protocol):
    """What some groups' widths cost: MACs, parameters, units or seconds."""

    def __call__(self, widths: np.ndarray) -> float:
        """The cost at these widths."""

    def change(self, widths: np.ndarray, index: int, steps: np.ndarray) -> np.ndarray:
        """How the cost changes if one group's width changes by each of `steps`."""


def allowed_widths(width: int, round_to: int | None) -> np.ndarray:
    """The widths that a group may have, rising. Its own is always one of them."""
    if round_to is None:
        round_to = 8 if width >= 128 else 4 if width >= 64 else 2 if width >= 32 else 1
    return np.append(np.arange(round_to, width, round_to), width)


class Allocator:
    """Chooses widths that fit a cost and add the least error.

    Args:
        cost: The cost of the groups' widths.
        widths: For each group, its allowed widths, rising.
        errors: For each group, its error at each of those widths.
    """

    def __init__(
        self,
        cost: Cost,
        widths: Sequence[np.ndarray],
        errors: Sequence[np.ndarray],
    ) -> None:
        self._cost, self._widths, self._errors = cost, widths, errors

    def __call__(self, limit: float, by_priority: bool = False) -> np.ndarray:
        """Widths that cost at most `limit`, which the narrowest must meet.

        Args:
            limit: The most that they may cost.
            by_priority: Whether `errors` are ranks. The group with the lowest then
                takes the next step, whatever that saves.
        """
        levels = np.array([len(each) - 1 for each in self._widths])
        while self._cost(self._at(levels)) > limit:
            widths = self._at(levels)
            prices = [
                np.inf
                if not level
                else self._errors[index][level - 1]
                if by_priority
                else self._price(widths, index, level)
                for index, level in enumerate(levels)
            ]
            levels[np.argmin(prices)] -= 1
        levels = self._refill(levels, limit)
        if self._cost(self._at(levels)) < (1 - TOLERANCE) * limit:
            levels = self._exchange(levels, limit)
        return self._at(levels)

    def _at(self, levels: np.ndarray) -> np.ndarray:
        return np.array(
            [each[level] for each, level in zip(self._widths, levels, strict=True)]
        )

    def _price(self, widths: np.ndarray, index: int, level: int) -> float:
        """The least error for each cost saved, over all deeper cuts of a group."""
        saved = -self._cost.change(
            widths, index, self._widths[index][:level] - widths[index]
        )
        added = self._errors[index][:level] - self._errors[index][level]
        return float(np.min(added / np.maximum(saved, 1e-12)))

    def _refill(
        self, levels: np.ndarray, limit: float, but: int | None = None
    ) -> np.ndarray:
        """Spends what the last step overshot on the most useful steps back."""
        levels = levels.copy()
        while True:
            widths, gains = self._at(levels), {}
            room = limit - self._cost(widths)
            for index, level in enumerate(levels):
                if level + 1 < len(self._widths[index]) and index != but:
                    step = self._widths[index][level + 1] - widths[index]
                    extra = float(self._cost.change(widths, index, step))
                    if extra <= room:
                        errors = self._errors[index]
                        gains[index] = (errors[level] - errors[level + 1]) / max(
                            extra, 1e-12
                        )
            if not gains:
                return levels
            levels[max(gains, key=gains.__getitem__)] += 1

    def _exchange(self, levels: np.ndarray, limit: float) -> np.ndarray:
        """Where steps are coarse, narrows one group so that others fill the budget."""
        options = [levels]
        for index in range(len(levels)):
            for level in itertools.islice(range(levels[index] - 1, -1, -1), 32):
                narrower = levels.copy()
                narrower[index] = level
                options.append(self._refill(narrower, limit, but=index))

        def badness(option: np.ndarray) -> tuple[float, float]:
            gap = 1 - self._cost(self._at(option)) / limit
            error = sum(
                each[level] for each, level in zip(self._errors, option, strict=True)
            )
            return max(gap, TOLERANCE), error

        return min(options, key=badness)
