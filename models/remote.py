"""Folders that only `tf.io.gfile` reaches, such as gs://, through a local copy."""

import atexit
import contextlib
import pathlib
import re
import shutil
import tempfile
from collections.abc import Iterator

from unitprune.utils import files
from unitprune.utils.lazy_tensorflow import tf

_STATE = "checkpoint"
_CHECKPOINT = re.compile(r"(ckpt-\d+)\.")
# The remote folder of each local copy.
_ADDRESSES: dict[pathlib.Path, str] = {}
# For each copy that writes: its files' times and sizes when they were last sent.
_SENT: dict[pathlib.Path, dict[pathlib.Path, tuple[int, int]]] = {}


def is_remote(path: files.PathLike) -> bool:
    """Whether a path starts with a scheme."""
    return isinstance(path, str) and "://" in path


@contextlib.contextmanager
def _reaching(path: str) -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        raise OSError(
            f"Could not reach {path}: {error.message}. Check the path, your access to "
            "it, and that this TensorFlow has its file system."
        ) from None


def fetch(source: str, folder: pathlib.Path, wanted: str | None = None) -> None:
    """Copies a folder's own files. Of its checkpoints, the `wanted` or the newest."""
    with _reaching(source):
        names = tf.io.gfile.listdir(source) if tf.io.gfile.isdir(source) else []
        if wanted is None and _STATE in names:
            state = tf.train.get_checkpoint_state(source)
            wanted = state and state.model_checkpoint_path.rpartition("/")[2]
        for name in names:
            path, found = f"{source.rstrip('/')}/{name}", _CHECKPOINT.match(name)
            skipped = name.startswith(".") or (found and found[1] != wanted)
            if not skipped and not tf.io.gfile.isdir(path):
                tf.io.gfile.copy(path, str(folder / name), overwrite=True)


def local(path: files.PathLike) -> pathlib.Path:
    """A path to read from. A remote file, checkpoint or run folder is copied here."""
    if not isinstance(path, str) or not is_remote(path):
        return pathlib.Path(path).expanduser()
    folder = pathlib.Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    parent, _, name = path.rstrip("/").rpartition("/")
    with _reaching(path):
        if found := _CHECKPOINT.match(f"{name}."):
            fetch(parent, folder, found[1])
        elif tf.io.gfile.isdir(path):
            fetch(path, folder)
            return folder
        for each in () if found else {name, "run.json"}:
            if each == name or tf.io.gfile.exists(f"{parent}/{each}"):
                tf.io.gfile.copy(f"{parent}/{each}", str(folder / each))
    return folder / name


@contextlib.contextmanager
def mirrored(source: str, writes: bool) -> Iterator[pathlib.Path]:
    """Yields a local copy of a folder. If it `writes`, changes are sent back."""
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name).resolve()
        fetch(source, folder)
        _ADDRESSES[folder] = source.rstrip("/")
        if writes:
            with _reaching(source):
                tf.io.gfile.makedirs(source)
            _SENT[folder] = _stamps(folder)
        try:
            yield folder
        finally:
            publish(folder)
            _SENT.pop(folder, None)
            del _ADDRESSES[folder]


def address(path: pathlib.Path) -> files.PathLike:
    """Where a file will be found, if its folder is only a local copy."""
    folder = _ADDRESSES.get(path.parent)
    return f"{folder}/{path.name}" if folder else path


def _stamps(folder: pathlib.Path) -> dict[pathlib.Path, tuple[int, int]]:
    paths = (p for p in folder.rglob("*") if p.is_file() and not p.name.startswith("."))
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in paths}


def publish(folder: pathlib.Path) -> None:
    """Sends a local copy's changes to its remote folder, if it has one."""
    if folder not in _SENT:
        return
    target, sent, stamps = _ADDRESSES[folder], _SENT[folder], _stamps(folder)
    changed = [path for path in stamps if stamps[path] != sent.get(path)]
    with _reaching(target):
        # The file that names the newest checkpoint goes once that is whole.
        for path in sorted(changed, key=lambda path: path.name == _STATE):
            final = f"{target}/{path.relative_to(folder).as_posix()}"
            parent = final.rpartition("/")[0]
            partial = f"{parent}/.partial-{path.name}"
            tf.io.gfile.makedirs(parent)
            tf.io.gfile.copy(str(path), partial, overwrite=True)
            tf.io.gfile.rename(partial, final, overwrite=True)
        for path in sent.keys() - stamps.keys():
            tf.io.gfile.remove(f"{target}/{path.relative_to(folder).as_posix()}")
    _SENT[folder] = stamps
