"""The processes that share a pass over some data, and add up what they find."""

import dataclasses
from collections.abc import Callable

import numpy as np


@dataclasses.dataclass(frozen=True)
class Workers:
    """One process's view of all that share a job. The default is a process on its own.

    Attributes:
        index: Its number. The chief's is 0.
        size: The number of processes.
        total: Sums an array over all of them. They must all call it, in one order.
    """

    index: int = 0
    size: int = 1
    total: Callable[[np.ndarray], np.ndarray] = np.asarray


ALONE = Workers()
