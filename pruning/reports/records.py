"""CSV tables whose rows are dataclasses of names and numbers."""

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

_VERSION = 1
# A spreadsheet runs a cell that starts like a formula, unless a quote comes first.
_QUOTED_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
_EXPECTED = {str: "a name", int: "a whole number", float: "a plain number"}


def to_csv(kind: Any, records: Iterable[Any], derived: Iterable[str] = ()) -> str:
    """The text of a table. `derived` names properties that get a column too."""
    names, text = [*_columns(kind), *derived], io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*names, "version"])
    for record in records:
        cells = [
            f"'{x}" if isinstance(x, str) and x.startswith(_QUOTED_STARTS) else x
            for x in (getattr(record, name) for name in names)
        ]
        writer.writerow([*cells, _VERSION])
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


def _columns(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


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
    if missing := [x for x in (*_columns(kind), "version") if header.count(x) != 1]:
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
        values = {
            field.name: _cell(cells, field.name, field.type, field.metadata)
            for field in dataclasses.fields(kind)
        }
        if (version := _cell(cells, "version", int, {})) != _VERSION:
            raise ValueError(f"it has format version {version}. Upgrade unitprune.")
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
