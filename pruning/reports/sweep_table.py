"""The results of a sweep: `sweep.json`, and `sweep.csv` with a row for each point."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from unitprune.reports import records
from unitprune.utils import files, storage

FILE = "sweep.csv"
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


@dataclasses.dataclass(frozen=True)
class Curve:
    """One layer swept with one method.

    Attributes:
        made_from: All that the figures depend on.
        points: The figures.
        dataset: Tells plots which curves are of one dataset, whatever their seeds.
    """

    made_from: dict[str, Any]
    points: list[Point]
    dataset: str | None = None


@dataclasses.dataclass
class Sweep(storage.Record):
    """A folder's curves, by the names of their pickles."""

    FILE_NAME = "sweep.json"
    curves: dict[str, Curve]

    def tables(self) -> dict[str, str]:
        return {FILE: to_csv(p for curve in self.curves.values() for p in curve.points)}


def to_csv(points: Iterable[Point]) -> str:
    """The text of a `sweep.csv`."""
    return records.to_csv(Point, points, derived=["fraction"])


def read(paths: Iterable[files.PathLike]) -> list[list[Point]]:
    """The points of each CSV file, and of each `sweep.csv` in or below a folder."""
    return [records.read(Point, path) for path in records.find(paths, FILE)]
