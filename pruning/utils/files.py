"""Files that appear whole or not at all, versioned JSON, digests and locks."""

import contextlib
import hashlib
import json
import os
import pathlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import filelock

PathLike = str | os.PathLike[str]

SAVED_MODEL = "saved_model.pb"


@contextlib.contextmanager
def writing(path: PathLike, *library_errors: type[Exception]) -> Iterator[None]:
    """Reports a failure to write `path` with the way out.

    Args:
        path: What the block writes.
        *library_errors: What a library that writes raises in place of `OSError`.
    """
    errors: tuple[type[Exception], ...] = (OSError, *library_errors)
    try:
        yield
    except errors as error:
        # TensorFlow starts a message with its operation, in double braces.
        first_line = str(error).rpartition("}} ")[2].partition("\n")[0]
        cause = getattr(error, "strerror", None) or first_line
        raise OSError(
            f"Could not write {path}: {cause}. Earlier results are intact. Check the "
            "free space and permissions there, then run the same command again."
        ) from error


def _scratch(target: pathlib.Path) -> pathlib.Path:
    # The suffix stays, since Keras and Matplotlib pick their format by it.
    return target.parent / f".partial-{target.name}"


@contextlib.contextmanager
def atomic(path: PathLike) -> Iterator[pathlib.Path]:
    """Yields a scratch path, which replaces `path` once the block has ended."""
    target = pathlib.Path(path)
    scratch = _scratch(target)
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
    if not os.path.lexists(path):
        return
    if marker and path.is_dir() and not any(path.iterdir()):
        return
    if not (path / marker if marker else path).is_file():
        raise FileExistsError(
            f"{path} exists, and is something else. Choose another name."
        )
    if marker == SAVED_MODEL:
        _require_plain_saved_model(path)
    if not overwrite:
        raise FileExistsError(
            f"{path} exists. Choose another name, or pass --overwrite."
        )


def _require_plain_saved_model(folder: pathlib.Path) -> None:
    if (folder / "keras_metadata.pb").exists():
        raise FileExistsError(
            f"{folder} holds a model that Keras 2 saved, and no earlier export. "
            "Choose another name."
        )
    for part in (folder / "variables", folder / "assets"):
        if part.is_symlink():
            raise FileExistsError(
                f"{part} is a link, so files elsewhere would be replaced. Choose "
                "another name."
            )


def require_apart(
    outputs: Mapping[str, pathlib.Path], inputs: Iterable[pathlib.Path]
) -> None:
    """Refuses outputs that are an input or each other, by any link or spelling.

    Args:
        outputs: Each path to write, by the flag that names it.
        inputs: The files and folders that are read.
    """
    flags: dict[object, str] = {}
    for flag, path in outputs.items():
        if (other := flags.setdefault(_identity(path), flag)) != flag:
            raise ValueError(
                f"{other} and {flag} must be different files, and both are {path}."
            )
        flags[_identity(_scratch(path))] = flag
    for path in inputs:
        if path.exists() and (clash := flags.get(_identity(path))):
            raise ValueError(
                f"{clash}={outputs[clash]} would replace {path}, which is an input of "
                "this command. Choose another name: --overwrite never replaces an "
                "input."
            )


def _identity(path: pathlib.Path) -> object:
    """What is equal for all names of one file, whether or not it exists yet."""
    if not path.exists():
        return os.path.normcase(os.path.realpath(path))
    status = path.stat()
    return status.st_dev, status.st_ino


def place(source: pathlib.Path, target: pathlib.Path) -> None:
    """Moves a file or a SavedModel to `target`, on the same disk.

    In a folder that exists, only the earlier SavedModel's files are replaced, and
    all others stay. If a move fails, the folder is put back as it was.
    """
    if not target.is_dir():
        source.replace(target)
        return
    # The graph leaves first and comes last, so that a mix of both never loads.
    new = sorted(
        (path.relative_to(source) for path in source.rglob("*") if path.is_file()),
        key=lambda name: name.name == SAVED_MODEL,
    )
    old = {target / name for name in new if (target / name).is_file()}
    old.update(target.glob("variables/variables.data-?????-of-?????"))
    leaving = sorted(old, key=lambda path: path.name != SAVED_MODEL)
    moves = [(path, source / f".replaced-{i}") for i, path in enumerate(leaving)]
    moves += [(source / name, target / name) for name in new]
    with contextlib.ExitStack() as undo:
        for start, end in moves:
            end.parent.mkdir(parents=True, exist_ok=True)
            start.replace(end)
            undo.callback(end.replace, start)
        undo.pop_all()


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
        require_version(content.get("version"), version, source)
    if missing := [key for key in keys if key not in content]:
        raise ValueError(f"{source} is damaged: it lacks {', '.join(missing)}.")
    return content


def require_version(found: Any, version: int, source: Any) -> None:
    """Refuses a file of another format version."""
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
