"""CSV tables whose rows are dataclasses of names and numbers.

A field's metadata may say `since` which version of the table it is a column.
"""

import contextlib
import csv
import dataclasses
import io
import math
import pathlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from unitprune.utils import files

Row = TypeVar("Row")

# A spreadsheet runs a cell that starts like a formula, unless a quote comes first.
_QUOTED_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
_EXPECTED = {str: "a name", int: "a whole number", float: "a plain number"}


def to_csv(kind: Any, records: Iterable[Any], derived: Iterable[str] = ()) -> str:
    """The text of a table. `derived` names properties that get a column too."""
    names, version = [*_columns(kind), *derived], _version(kind)
    rows = ([*(getattr(each, name) for name in names), version] for each in records)
    return csv_text([[*names, "version"], *rows])


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    """Rows as CSV, in which no text is a formula."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [
            f"'{x}" if isinstance(x, str) and x.startswith(_QUOTED_STARTS) else x
            for x in row
        ]
        for row in rows
    )
    return text.getvalue()


def find(paths: Iterable[files.PathLike], *names: str) -> list[pathlib.Path]:
    """The distinct files: those given, and those with these names below folders."""
    found: list[pathlib.Path] = []
    for path in map(pathlib.Path, paths):
        below = sorted(table for name in names for table in path.rglob(name))
        tables = [path] if path.is_file() else below
        if not tables:
            raise FileNotFoundError(
                f"There is no {' or '.join(names)} at or below {path}. Give the "
                "--outdir of the experiment."
            )
        found += [table.resolve() for table in tables]
    return list(dict.fromkeys(found))


def _columns(kind: Any, version: float = math.inf) -> dict[str, dataclasses.Field[Any]]:
    """The columns that a version of the table has."""
    fields = dataclasses.fields(kind)
    return {x.name: x for x in fields if x.metadata.get("since", 1) <= version}


def _version(kind: Any) -> int:
    return max(field.metadata.get("since", 1) for field in dataclasses.fields(kind))


def read(kind: type[Row], path: pathlib.Path) -> list[Row]:
    """Reads a table, also after an editor or a spreadsheet has saved it again."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        # Spreadsheets in many countries save with semicolons.
        delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
        reader = csv.reader(
            io.StringIO(text), delimiter=delimiter, skipinitialspace=True
        )
        rows = [(reader.line_num, row) for row in reader if "".join(row).strip()]
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"{path} is not CSV text in UTF-8: {error}.") from None
    first_row = rows[0][1] if rows else []
    header = [cell.strip().lower().replace(" ", "_") for cell in first_row]
    if missing := [x for x in (*_columns(kind, 1), "version") if header.count(x) != 1]:
        raise ValueError(
            f"The first line of {path} must name each column once. It does "
            f"not for: {', '.join(missing)}."
        )
    if len(rows) == 1:
        raise ValueError(f"{path} has no points. Run the experiment again.")
    return [
        _row(kind, dict(zip(header, row, strict=False)), f"Line {line} of {path}")
        for line, row in rows[1:]
    ]


def _row(kind: Any, cells: Mapping[str, str], where: str) -> Any:
    try:
        if not 1 <= (version := _cell(cells, "version", int, {})) <= _version(kind):
            raise ValueError(f"it has format version {version}. Upgrade unitprune.")
        values = {
            name: _cell(cells, name, field.type, field.metadata)
            for name, field in _columns(kind, version).items()
        }
        return kind(**values)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def _cell(
    cells: Mapping[str, str], name: str, kind: Any, metadata: Mapping[str, Any]
) -> Any:
    text = cells.get(name, "").strip()
    if kind is str and (text or metadata.get("may_be_empty")):
        return text.removeprefix("'")
    with contextlib.suppress(ValueError):
        number = float(text)
        if math.isfinite(number) and kind(number) == number:
            return kind(number)
    raise ValueError(f"`{name}` must be {_EXPECTED[kind]}, got {text!r}.")
