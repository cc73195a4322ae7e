"""The reward protocols."""

import dataclasses
import math
from collections.abc import Callable

_EXPERIMENTAL_SLACK = 0.002


@dataclasses.dataclass(frozen=True)
class Performance:
    """What a reward is computed from.

    Attributes:
        top1: Accuracy on the validation data, in percent.
        top5: Likewise, within the five likeliest classes.
        loss: The mean loss there.
        macs: Of the pruned model.
        full_macs: Of the original.
        target_density: The share of those that should remain, or None.
    """

    top1: float
    top5: float
    loss: float
    macs: int
    full_macs: int
    target_density: float | None

    @property
    def accuracy(self) -> float:
        """`top1` from 0 to 1."""
        return self.top1 / 100

    @property
    def density(self) -> float:
        """The share of the MACs that remains."""
        return self.macs / self.full_macs

    @property
    def excess(self) -> float:
        """How far the density is above the target."""
        return self.density - (self.target_density or 1)


Reward = Callable[[Performance], float]


def _harmonic_mean(x: Performance) -> float:
    saved = 1 - x.density
    return 2 * x.accuracy * saved / (x.accuracy + saved or 1)


PROTOCOLS: dict[str, Reward] = {
    "mac-constrained": lambda x: x.accuracy,
    "accuracy-guaranteed": lambda x: -(1 - x.accuracy) * math.log(x.macs),
    "mac-constrained-experimental": lambda x: (
        -3 - x.density if x.excess > _EXPERIMENTAL_SLACK else 1 + x.accuracy
    ),
    "punish-agent": lambda x: x.accuracy if x.excess <= 0 else -x.excess,
    "harmonic-mean": _harmonic_mean,
}
NEED_A_TARGET = ("mac-constrained", "mac-constrained-experimental", "punish-agent")
