"""`sweep.csv`: one row for each point of a sweep."""

import dataclasses
from collections.abc import Iterable

from unitprune.reports import records
from unitprune.utils import files

FILE = "sweep.csv"
RECORD = "sweep.json"
FIGURES = ("train_loss", "train_acc", "test_loss", "test_acc")


@dataclasses.dataclass(frozen=True)
class Point:
    """The figures after `count` of a layer's `units` were pruned.

    `method` is the scorer, and `repair` is "none", "mean" or "refit".
    """

    layer: str
    method: str
    repair: str
    val_size: int
    seed: int
    units: int
    count: int
    train_loss: float
    train_acc: float
    test_loss: float
    test_acc: float

    def __post_init__(self) -> None:
        if not 0 <= self.count < self.units:
            raise ValueError("`count` must be from 0 to one less than `units`.")

    @property
    def fraction(self) -> float:
        """The share of the units that were pruned."""
        return self.count / self.units


def to_csv(points: Iterable[Point]) -> str:
    """The text of a `sweep.csv`."""
    return records.to_csv(Point, points, derived=["fraction"])


def read(paths: Iterable[files.PathLike]) -> list[list[Point]]:
    """The points of each CSV file, and of each `sweep.csv` in or below a folder."""
    return [records.read(Point, path) for path in records.find(paths, FILE)]
