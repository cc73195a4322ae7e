"""`sweep.csv`: one row for each point of a sweep."""

import csv
import dataclasses
import io
import math
import pathlib
from collections.abc import Iterable, Mapping
from typing import Any

from unitprune import files

FILE = "sweep.csv"
FIGURES = ("train_loss", "train_acc", "test_loss", "test_acc")

_VERSION = 1
# A spreadsheet runs a cell that starts like a formula, unless a quote comes first.
_QUOTED_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


@dataclasses.dataclass(frozen=True)
class Point:
    """The figures after `count` of a layer's `units` were pruned.

    `method` is the scorer, and `repair` is "mean" (bias propagation) or "none".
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

    @property
    def fraction(self) -> float:
        """The share of the units that were pruned."""
        return self.count / self.units


_TYPES: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(Point)}


def to_csv(points: Iterable[Point]) -> str:
    """The text of a `sweep.csv`."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*_TYPES, "fraction", "version"])
    for point in points:
        cells = [
            f"'{x}" if isinstance(x, str) and x.startswith(_QUOTED_STARTS) else x
            for x in dataclasses.astuple(point)
        ]
        writer.writerow([*cells, point.fraction, _VERSION])
    return text.getvalue()


def read(paths: Iterable[files.PathLike]) -> list[list[Point]]:
    """Reads CSV files, and every `sweep.csv` in or below folders.

    Returns:
        The points of each distinct file.
    """
    found: list[pathlib.Path] = []
    for path in map(pathlib.Path, paths):
        tables = [path] if path.is_file() else sorted(path.rglob(FILE))
        if not tables:
            raise FileNotFoundError(
                f"There is no {FILE} at or below {path}. Give the --outdir of "
                "`unitprune eval_layer`."
            )
        found += [table.resolve() for table in tables]
    return [_read_file(path) for path in dict.fromkeys(found)]


def _read_file(path: pathlib.Path) -> list[Point]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, skipinitialspace=True)
            rows = [(reader.line_num, row) for row in reader if "".join(row).strip()]
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"{path} is not CSV text in UTF-8: {error}.") from None
    header = (
        [cell.strip().lower().replace(" ", "_") for cell in rows[0][1]] if rows else []
    )
    if missing := [name for name in (*_TYPES, "version") if header.count(name) != 1]:
        raise ValueError(
            f"The first line of {path} must name each column once, with commas "
            f"between them. It does not for: {', '.join(missing)}."
        )
    if len(rows) == 1:
        raise ValueError(f"{path} has no points. Run `unitprune eval_layer` again.")
    return [
        _point(dict(zip(header, row, strict=False)), f"Line {line} of {path}")
        for line, row in rows[1:]
    ]


def _point(cells: Mapping[str, str], where: str) -> Point:
    values: dict[str, Any] = {}
    for name, kind in {"version": int, **_TYPES}.items():
        text = cells.get(name, "").strip()
        try:
            number = None if kind is str else float(text)
            valid = (
                text
                if number is None
                else math.isfinite(number) and kind(number) == number
            )
        except ValueError:
            valid = False
        if not valid:
            expected = {str: "a name", int: "a whole number", float: "a plain number"}[
                kind
            ]
            raise ValueError(f"{where}: `{name}` must be {expected}, got {text!r}.")
        values[name] = text.removeprefix("'") if number is None else kind(number)
    if (version := values.pop("version")) != _VERSION:
        raise ValueError(f"{where} has format version {version}. Upgrade unitprune.")
    values["repair"] = values["repair"].lower()
    point = Point(**values)
    if not 0 <= point.count < point.units:
        raise ValueError(f"{where}: `count` must be from 0 to one less than `units`.")
    return point
