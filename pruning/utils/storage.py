"""The two formats that unitprune stores: records as JSON, and state as .npz.

Both carry a version, are written atomically, and are read without running code.
"""

import dataclasses
import io
import pathlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from unitprune.utils import files

_VERSION = 1

# Arrays by name. Where it is written, a value may also be a further dict or a list.
State = Mapping[str, Any]


@dataclasses.dataclass
class Record:
    """A dataclass that is kept as a JSON file. Reading checks its fields' types."""

    FILE_NAME: ClassVar[str]
    VERSION: ClassVar[int] = _VERSION

    @classmethod
    def upgraded(cls, content: dict[str, Any]) -> dict[str, Any]:
        """The content of a file of any earlier version, as this version has it."""
        return content

    @classmethod
    def find(cls, folder: files.PathLike) -> Self | None:
        """Reads a folder's record, if it has one."""
        path = pathlib.Path(folder, cls.FILE_NAME)
        if not path.is_file():
            return None
        import pydantic  # Slow to import, and a new folder needs none.

        content = files.from_json(path.read_bytes(), None, (), path)
        if content.get("version") not in range(1, cls.VERSION):
            files.require_version(content.get("version"), cls.VERSION, path)
        try:
            return pydantic.TypeAdapter(cls).validate_python(cls.upgraded(content))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"]))
            raise ValueError(f"{path} is damaged: `{field}`: {first['msg']}.") from None

    def save(self, folder: pathlib.Path) -> None:
        """Writes the record, and then the tables that are made from it."""
        text = files.to_json(dataclasses.asdict(self), self.VERSION)
        for name, content in {self.FILE_NAME: text, **self.tables()}.items():
            files.write(folder / name, content)

    def tables(self) -> dict[str, str]:
        """The text of each CSV file that is made from the record, by its name."""
        return {}


def state_bytes(state: State) -> bytes:
    """The content of a state's file. Nested names are joined with `/`."""
    import numpy as np  # Commands set NumPy's environment before they import it.

    arrays: dict[str, Any] = {}
    for name, value in _flat(state):
        array = np.asarray(value)
        # An .npz file has no bfloat16.
        arrays[name] = array.astype(np.float32) if array.dtype.kind == "V" else array
    np.savez(file := io.BytesIO(), version=_VERSION, **arrays)
    return file.getvalue()


def _flat(state: State | list[Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in enumerate(state) if isinstance(state, list) else state.items():
        if isinstance(value, Mapping | list):
            yield from _flat(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def save_state(path: files.PathLike, state: State) -> None:
    """Writes a state's file."""
    files.write(path, state_bytes(state))


def load_state(file: files.PathLike | bytes, source: Any = None) -> dict[str, Any]:
    """Reads a state's file or its bytes, with flat names. Messages say `source`."""
    import numpy as np

    source = source or file
    opened = io.BytesIO(file) if isinstance(file, bytes) else file
    try:
        with np.load(opened, allow_pickle=False) as stored:
            arrays = dict(stored)
        version = int(arrays.pop("version"))
    except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error):
        raise ValueError(
            f"{source!s} is damaged, or is no .npz file that unitprune wrote."
        ) from None
    files.require_version(version, _VERSION, source)
    return arrays


def section(state: State, name: str | int) -> dict[str, Any]:
    """What was nested under a name, in its order."""
    prefix = f"{name}/"
    return {k.removeprefix(prefix): x for k, x in state.items() if k.startswith(prefix)}
