"""When things happen, and how a level moves. Recipes and callbacks share these."""

import dataclasses
import math
from collections.abc import Callable

from unitprune.utils import checks

CURVES: dict[str, Callable[[float], float]] = {
    "linear": lambda x: x,
    "cubic": lambda x: 1 - (1 - x) ** 3,
    "inverse_cubic": lambda x: 1 - (1 - x) ** (1 / 3),
    "cosine": lambda x: (1 - math.cos(math.pi * x)) / 2,
}
# Keeps 0.3 epochs of 10 steps from being a little more than 3 steps.
SLACK = 1e-9


@dataclasses.dataclass(frozen=True)
class Gradual:
    """A level that moves from `init` at `start` to `final` at `end`, and stays.

    The cubic curve is that of Zhu and Gupta 2017, "To Prune, or Not to Prune".
    """

    init: float
    final: float
    start: float
    end: float
    inter_func: str = "cubic"

    def __post_init__(self) -> None:
        checks.non_negative(init=self.init, final=self.final)
        checks.non_negative(start=self.start, end=self.end)
        if self.end < self.start:
            raise ValueError(f"`end` ({self.end}) is before `start` ({self.start}).")
        checks.choice("inter_func", self.inter_func, CURVES)

    def __call__(self, time: float) -> float:
        """The level at a time, which is in the units of `start` and `end`."""
        if time >= self.end - SLACK:
            return self.final
        x = max(0, time - self.start) / (self.end - self.start or 1)
        return self.init + CURVES[self.inter_func](x) * (self.final - self.init)


@dataclasses.dataclass(frozen=True)
class Timing:
    """Updates at step `start`, then `every` so many steps, and a last one at `end`.

    None means no updates between the two, or no end.
    """

    start: int = 0
    every: int | None = None
    end: int | None = None

    @classmethod
    def in_epochs(
        cls, start: float, every: float | None, end: float, steps_per_epoch: int
    ) -> "Timing":
        """From a recipe's epochs, where -1 means at once, every step, and never."""

        def steps(epochs: float) -> int:
            return max(0, math.ceil(epochs * steps_per_epoch - 1e-6))

        return cls(
            steps(start),
            None if every is None else max(1, steps(every)),
            None if end < 0 else steps(end),
        )

    def latest(self, step: int) -> int | None:
        """The last step up to this one at which an update is due."""
        if step < self.start:
            return None
        if self.is_over(step):
            return self.end
        return step - (step - self.start) % self.every if self.every else self.start

    def is_over(self, step: int) -> bool:
        """Whether the end has come."""
        return self.end is not None and step >= self.end


def sawtooth(step: int, cycle: int, total: int) -> float:
    """How far, from 0 to 1, a step is in its cycle. A short last one is whole too."""
    step = min(step, total - 1)
    length = min(cycle, total - step // cycle * cycle)
    return step % cycle / (length - 1) if length > 1 else 0
