"""An experiment's output folder, in which results are resumed and never replaced.

Each kind of experiment has a record: a JSON file that says what its results were made
from. A sweep's and a comparison's hold the results too, while a run has checkpoints
and a search its agent's state. Only the process that claims a folder writes to it, so
results may be computed anywhere, and be saved in any order as they arrive.
"""

import contextlib
import glob
import os
import pathlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import gin

from unitprune import backend
from unitprune.experiments.common import onednn
from unitprune.models import remote
from unitprune.models.run_folder import INITIAL, MODEL, PLAN, RunRecord
from unitprune.reports import amc_table, compare_table, sweep_table
from unitprune.utils import files, storage
from unitprune.utils.workers import ALONE, Workers

CONFIG = "config.gin"
RECIPE = "recipe.yaml"

Record = TypeVar("Record", bound=storage.Record)


class _Kind(NamedTuple):
    """What messages call a kind of experiment, and patterns of its result files."""

    title: str
    results: tuple[str, ...]


_KINDS: dict[type[storage.Record], _Kind] = {
    RunRecord: _Kind("a training run", (MODEL, PLAN, INITIAL, "ckpt-*.index")),
    sweep_table.Sweep: _Kind("a sweep", (sweep_table.FILE,)),
    compare_table.Comparison: _Kind(
        "a comparison", (compare_table.FILE, compare_table.CORRELATIONS_FILE)
    ),
    amc_table.Search: _Kind(
        "a search", (MODEL, PLAN, INITIAL, amc_table.FILE, amc_table.STATE)
    ),
}


class Store(Generic[Record]):
    """A claimed folder. It refuses one that holds anything of another origin.

    Attributes:
        folder: The folder, or the local copy of a remote one.
        record: What earlier starts have stored. None for a new folder.
    """

    def __init__(self, folder: pathlib.Path, kind: type[Record]) -> None:
        self.folder, self._title = folder, _KINDS[kind].title
        for other in _KINDS.keys() - {kind}:
            self.refuse([other.FILE_NAME], f"from {_KINDS[other].title}")
        self.record = kind.find(folder)
        if self.record is None:
            self.refuse(_KINDS[kind].results, f"but no {kind.FILE_NAME}")
            self._refuse_users_settings()

    def refuse(self, patterns: Iterable[str], reason: str) -> None:
        """Refuses a folder that holds a file with any of these names."""
        for pattern in patterns:
            for path in self.folder.glob(pattern):
                raise ValueError(
                    f"{self.folder} already holds {path.name}, {reason}. Nothing is "
                    "ever overwritten, so choose another --outdir."
                )

    def require_same(
        self, stored: Mapping[str, Any], settings: Mapping[str, Any], advice: str = ""
    ) -> None:
        """Refuses to go on from results that were made with other settings.

        A key that starts with "the " is a digest, whose value is not shown.
        """
        changed = [
            k for k in {**stored, **settings} if stored.get(k) != settings.get(k)
        ]
        changes = [
            f"{key} changed"
            if key.startswith("the ")
            else f"`{key}` was {stored.get(key)!r} and is now {settings.get(key)!r}"
            for key in changed
        ]
        if changes:
            raise ValueError(
                f"{self.folder} holds {self._title} with other settings: "
                f"{'; '.join(changes)}. Use its settings, or another --outdir. "
                f"{advice}".rstrip()
            )

    def save(self, record: Record) -> None:
        """Writes the record, and the tables that are made from it."""
        record.save(self.folder)
        self.record = record

    def save_config(self) -> None:
        """Writes the operative gin config, and which kernels are in use."""
        files.write(self.folder / CONFIG, _operative_config())
        onednn.record(self.folder)

    def _refuse_users_settings(self) -> None:
        if (self.folder / onednn.Kernels.FILE_NAME).exists():
            return  # An experiment has started here, and has no results yet.
        for path in (self.folder / CONFIG, self.folder / RECIPE):
            if path.exists():
                raise FileExistsError(
                    f"{path} is no experiment's own, and would be replaced. Choose "
                    "another --outdir, or rename the file."
                )


@contextlib.contextmanager
def claim(
    outdir: files.PathLike, kind: type[Record], workers: Workers = ALONE
) -> Iterator[Store[Record]]:
    """Creates the folder if need be, and keeps other processes out of it.

    A remote folder is worked on in a local copy. Any worker but the chief gets a copy
    too, to resume from, and what it writes there is thrown away.
    """
    with backend.library_call():  # An experiment seeds the global states.
        if workers.index or remote.is_remote(outdir):
            source = os.path.expanduser(outdir)
            with remote.mirrored(source, writes=not workers.index) as copy:
                yield Store(copy, kind)
            return
        folder = pathlib.Path(outdir).expanduser().resolve()
        if glob.has_magic(str(folder)):
            raise ValueError(
                f"TensorFlow cannot read checkpoints from a path with *, ? or [ in it, "
                f"such as {folder}. Choose another --outdir."
            )
        with files.locked(folder):
            yield Store(folder, kind)


def _operative_config() -> str:
    """Gin's own text, and then the bindings of functions that were not called.

    A scorer whose results are there already is such a function.
    """
    text = gin.operative_config_str()
    called = _bindings(text)
    uncalled = [
        binding
        for function, bindings in _bindings(gin.config_str()).items()
        if function not in called
        for binding in bindings
    ]
    if uncalled:
        text += "\n".join(["", "# Bound, but not called in this start:", *uncalled, ""])
    return text


def _bindings(config: str) -> dict[str, list[str]]:
    """The statements that gin has printed, by their scoped function or their macro."""
    found: dict[str, list[str]] = {}
    for match in re.finditer(r"^([\w./]+?)(?:\.\w+)? = .*(?:\n +.*)*", config, re.M):
        found.setdefault(match[1], []).append(match[0])
    return found
