"""CSV tables whose rows are dataclasses of names and numbers."""

import csv
import dataclasses
import io
import math
import pathlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from unitprune.utils import files

Record = TypeVar("Record")

_VERSION = 1
# A spreadsheet runs a cell that starts like a formula, unless a quote comes first.
_QUOTED_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def to_csv(kind: Any, records: Iterable[Any], derived: Iterable[str] = ()) -> str:
    """The text of a table. `derived` names properties that get a column too."""
    names, text = [*_types(kind), *derived], io.StringIO()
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
        tables = (
            [path]
            if path.is_file()
            else sorted(p for n in names for p in path.rglob(n))
        )
        if not tables:
            raise FileNotFoundError(
                f"There is no {' or '.join(names)} at or below {path}. Give the "
                "--outdir of the experiment."
            )
        found += [table.resolve() for table in tables]
    return list(dict.fromkeys(found))


def _types(kind: Any) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(kind)}


def read(kind: type[Record], path: pathlib.Path) -> list[Record]:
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
    header = (
        [cell.strip().lower().replace(" ", "_") for cell in rows[0][1]] if rows else []
    )
    if missing := [
        name for name in (*_types(kind), "version") if header.count(name) != 1
    ]:
        raise ValueError(
            f"The first line of {path} must name each column once. It does "
            f"not for: {', '.join(missing)}."
        )
    if len(rows) == 1:
        raise ValueError(f"{path} has no points. Run the experiment again.")
    return [
        _record(kind, dict(zip(header, row, strict=False)), f"Line {line} of {path}")
        for line, row in rows[1:]
    ]


def _record(kind: Any, cells: Mapping[str, str], where: str) -> Any:
    values: dict[str, Any] = {}
    optional = [
        x.name for x in dataclasses.fields(kind) if x.metadata.get("may_be_empty")
    ]
    for name, cast in {"version": int, **_types(kind)}.items():
        text = cells.get(name, "").strip()
        try:
            number = None if cast is str else float(text)
            valid = (
                text
                if number is None
                else math.isfinite(number) and cast(number) == number
            )
        except ValueError:
            valid = False
        if not valid and name not in optional:
            expected = {str: "a name", int: "a whole number", float: "a plain number"}[
                cast
            ]
            raise ValueError(f"{where}: `{name}` must be {expected}, got {text!r}.")
        values[name] = text.removeprefix("'") if number is None else cast(number)
    if (version := values.pop("version")) != _VERSION:
        raise ValueError(f"{where} has format version {version}. Upgrade unitprune.")
    try:
        return kind(**values)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
