"""Gathers a comparison's rows into independent runs, for tables and plots.

A run is a trained network, and its seeds are averaged: they share that network's luck.
Where all rows are of one network, each seed is a run.
"""

import dataclasses
import statistics
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from unitprune.reports.compare_table import UNPRUNED, Row


class Spread(NamedTuple):
    """The mean and sample standard deviation of some runs. One run has no deviation."""

    mean: float
    deviation: float | None
    runs: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        """From one value for each run."""
        deviation = statistics.stdev(values) if len(values) > 1 else None
        return cls(statistics.fmean(values), deviation, len(values))


def is_unpruned(row: Row) -> bool:
    """Whether it is a network's own row. A label may follow the method's name."""
    return split_label(row.method)[0] == UNPRUNED


def split_label(method: str) -> tuple[str, str]:
    """A scorer's name, and what tells its runs from unlike ones: "norm", "[a]"."""
    name, _, label = method.partition(" [")
    return name, label and f"[{label}"


def by_run(tables: Sequence[Sequence[Any]]) -> dict[Hashable, list[Any]]:
    """The rows of each run. A table of version 1 is one network's."""
    pairs = [
        (row.network or str(i), row) for i, rows in enumerate(tables) for row in rows
    ]
    networks: dict[str, set[str]] = {}
    for network, row in pairs:
        networks.setdefault(split_label(row.method)[1], set()).add(network)
    runs: dict[Hashable, list[Any]] = {}
    for network, row in pairs:
        is_alone = len(networks[split_label(row.method)[1]]) == 1
        runs.setdefault((network, row.seed if is_alone else None), []).append(row)
    return runs


def over_seeds(rows: Sequence[Row]) -> list[Row]:
    """One run's rows, with the figures of those that differ only in seed averaged."""
    alike: dict[Hashable, list[Row]] = {}
    for row in rows:
        alike.setdefault(dataclasses.replace(row.cell, seed=0), []).append(row)
    return [
        dataclasses.replace(
            same[0],
            test_loss=statistics.fmean(row.test_loss for row in same),
            test_acc=statistics.fmean(row.test_acc for row in same),
        )
        for same in alike.values()
    ]
