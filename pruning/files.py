"""Files that appear whole or not at all, versioned JSON, digests and locks."""

import contextlib
import hashlib
import io
import json
import os
import pathlib
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import filelock

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Reports a failure to write `path` with the way out."""
    try:
        yield
    except OSError as error:
        raise OSError(
            f"Could not write {path}: {error.strerror or error}. Earlier results "
            "are intact. Check the free space and permissions there, then run the "
            "same command again."
        ) from error


@contextlib.contextmanager
def atomic(path: PathLike) -> Iterator[pathlib.Path]:
    """Yields a scratch path, which replaces `path` once the block has ended."""
    target = pathlib.Path(path)
    # The suffix stays, since Keras and Matplotlib pick their format by it.
    scratch = target.with_name(f".partial-{target.name}")
    with writing(target):
        try:
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)


def require_free(
    path: pathlib.Path, overwrite: bool, marker: str | None = None
) -> None:
    """Refuses a path that cannot, or may not, be written.

    Args:
        path: A file to write, or with a `marker` a folder.
        overwrite: Whether what is there may be replaced.
        marker: The file that an existing folder must hold for it to be replaced.
    """
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise FileNotFoundError(
            f"Cannot write {path}: {path.parent} is no writable folder."
        )
    if not path.exists():
        return
    if not (path / marker if marker else path).is_file():
        raise FileExistsError(
            f"{path} exists, and is something else. Choose another name."
        )
    if not overwrite:
        raise FileExistsError(
            f"{path} exists. Choose another name, or pass --overwrite."
        )


def write(path: PathLike, content: str | bytes) -> None:
    """Writes a file atomically. One that already has this content is left alone."""
    target = pathlib.Path(path)
    raw = content.encode() if isinstance(content, str) else content
    if not target.is_file() or target.read_bytes() != raw:
        with atomic(target) as scratch:
            scratch.write_bytes(raw)


def to_json(content: dict[str, Any], version: int) -> str:
    """The text of one of our JSON formats."""
    return json.dumps({"version": version, **content}, indent=1) + "\n"


def from_json(
    text: str | bytes, version: int | None, keys: Iterable[str], source: Any
) -> dict[str, Any]:
    """Parses a JSON object that must have `keys` and, unless None, `version`."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source} is damaged: not valid JSON ({error}).") from None
    if not isinstance(content, dict):
        raise ValueError(f"{source} is damaged: it should hold a JSON object.")
    if version is not None:
        _require_version(content.get("version"), version, source)
    if missing := [key for key in keys if key not in content]:
        raise ValueError(f"{source} is damaged: it lacks {', '.join(missing)}.")
    return content


def to_npz(arrays: Mapping[str, Any], version: int) -> bytes:
    """The bytes of one of our formats of named arrays."""
    import numpy as np

    file = io.BytesIO()
    np.savez(file, version=version, **arrays)
    return file.getvalue()


def from_npz(file: Any, version: int, source: Any) -> dict[str, Any]:
    """Reads what `to_npz` gave, from a path or an open file. It never unpickles."""
    import numpy as np

    try:
        with np.load(file, allow_pickle=False) as stored:
            arrays = dict(stored)
        found = int(arrays.pop("version"))
    except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error):
        raise ValueError(
            f"{source} is damaged, or is no .npz file that unitprune wrote."
        ) from None
    _require_version(found, version, source)
    return arrays


def _require_version(found: Any, version: int, source: Any) -> None:
    if found != version:
        raise ValueError(
            f"{source} has format version {found!r}, and this unitprune reads version "
            f"{version}. Upgrade unitprune if the file is newer."
        )


def digest(parts: Iterable[Any]) -> str:
    """A short hash of a stream of bytes, NumPy arrays and JSON values."""
    hashed = hashlib.sha256()
    for part in parts:
        if hasattr(part, "tobytes"):
            hashed.update(part.tobytes())
        elif isinstance(part, bytes):
            hashed.update(part)
        else:
            hashed.update(json.dumps(part, sort_keys=True).encode())
    return hashed.hexdigest()[:20]


@contextlib.contextmanager
def locked(folder: PathLike) -> Iterator[None]:
    """Creates `folder` and keeps other processes out. A killed holder frees it."""
    path = pathlib.Path(folder).resolve()
    lock = filelock.FileLock(path / ".lock", timeout=0, is_singleton=True)
    with writing(folder):
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise ValueError(
                f"{folder} is in use by another process. Wait for it to end, or "
                "choose another --outdir."
            ) from None
    try:
        yield
    finally:
        lock.release()
