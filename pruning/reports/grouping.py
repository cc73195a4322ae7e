"""Reads results for a plot or a table, named so that only comparable runs are averaged.

Runs are comparable if they have the same architecture, dataset, settings, training and
scorer's code. Their seeds, and so their weights, may differ.
"""

import dataclasses
import functools
import os
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

from unitprune.reports import compare_table, records
from unitprune.reports.compare_table import Comparison, CorrelationRow, Network, Row
from unitprune.reports.sweep_table import Point, Sweep
from unitprune.utils import files

_COMPARISON_SETUP = (
    "the data",
    "scaling",
    "image_size",
    "val_size",
    "exclude",
    "round_to",
)


@dataclasses.dataclass(frozen=True)
class _Origin:
    """Digests of what a row was made from, and the name of its network, if any."""

    setup: str
    code: str
    network: str = dataclasses.field(default="", compare=False)


_Table = list[tuple[Any, _Origin]]


def read_sweeps(paths: Sequence[pathlib.Path]) -> list[list[Point]]:
    """The points of each `sweep.csv`."""
    return _named(paths, _read_sweep)


def read_comparisons(paths: Sequence[pathlib.Path]) -> list[list[Row]]:
    """The rows of each `compare.csv`."""
    return _named(paths, _read_comparison)


def _record(table: pathlib.Path, kind: Any) -> Any:
    """The record that a table was made from, if that lies beside it."""
    is_its_own = table.with_suffix(".json").name == kind.FILE_NAME
    return kind.find(table.parent) if is_its_own else None


def _read_sweep(path: pathlib.Path) -> _Table:
    origins = {}
    sweep = _record(path, Sweep) or Sweep({})
    for curve in sweep.curves.values():
        made_from, point = curve.made_from, curve.points[0]
        # Where the dataset is not recorded, only the same weights show that it agrees.
        dataset = curve.dataset or made_from.get("the model's weights")
        origins[_curve_of(point)] = _Origin(
            files.digest([made_from["the architecture"], dataset]),
            made_from["the scorer's code"],
        )
    points = records.read(Point, path)
    widths = files.digest(sorted({(point.layer, point.units) for point in points}))
    return [(p, origins.get(_curve_of(p), _Origin(widths, ""))) for p in points]


def _curve_of(point: Point) -> tuple[str, str, str, int]:
    return point.layer, point.method, point.repair.lower(), point.val_size


def read_correlations(paths: Sequence[pathlib.Path]) -> list[list[CorrelationRow]]:
    """The rows of each `correlations.csv`."""
    return _named(paths, functools.partial(_read_comparison, kind=CorrelationRow))


def _read_comparison(path: pathlib.Path, kind: Any = Row) -> _Table:
    name = compare_table.FILE if kind is CorrelationRow else path.name
    record = _record(path.with_name(name), Comparison) or Comparison({}, [])
    shared, table = [record.made_from.get(key) for key in _COMPARISON_SETUP], []
    for row in records.read(kind, path):
        network = record.networks.get(row.network, Network("", "", ""))
        setup = files.digest([shared, network.architecture, network.training])
        code = record.made_from.get(f"the code of {row.method}", "")
        # Between folders, only its weights tell which network a name stands for.
        identified = dataclasses.replace(row, network=network.weights or row.network)
        table.append((identified, _Origin(setup, code, row.network)))
    return table


def _named(
    paths: Sequence[pathlib.Path], read: Callable[[pathlib.Path], _Table]
) -> list[list[Any]]:
    """Where runs differ, a method is followed by its first folder, or network."""
    tables = []
    for path in paths:
        try:
            tables.append(read(path))
        except LookupError as error:
            record = path.with_suffix(".json")
            raise ValueError(f"{record} is damaged: {error!r}.") from None
    above = os.path.commonpath([path.parent.parent for path in paths])
    labels: dict[str, dict[_Origin, str]] = {}
    for path, table in zip(paths, tables, strict=True):
        folder = path.parent.relative_to(above).as_posix()
        has_kinds = len({origin.setup for _, origin in table}) > 1
        for row, origin in table:
            place = origin.network if has_kinds and origin.network else folder
            known = labels.setdefault(row.method, {})
            taken = place in known.values()
            known.setdefault(origin, f"{place}, {len(known) + 1}" if taken else place)
    one_setup = len({origin.setup for table in tables for _, origin in table}) == 1

    def named(row: Any, origin: _Origin) -> Any:
        known = labels[row.method]
        if one_setup and len(known) == 1:
            return row
        return dataclasses.replace(row, method=f"{row.method} [{known[origin]}]")

    return [[named(*pair) for pair in table] for table in tables]
