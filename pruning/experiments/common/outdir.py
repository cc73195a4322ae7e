"""Claims an output folder, without ever overwriting what another run left there."""

import contextlib
import glob
import logging
import os
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import gin
import keras

from unitprune.experiments.common import onednn, provenance
from unitprune.models import model_files, remote, run_folder
from unitprune.reports import amc_table, compare_table, sweep_table
from unitprune.training import recovery
from unitprune.utils import files
from unitprune.utils.workers import ALONE, Workers

CONFIG, RECIPE = "config.gin", "recipe.yaml"
SWEEP_RECORD = sweep_table.RECORD
COMPARE_RECORD = compare_table.RECORD
AMC_RECORD = amc_table.RECORD

# The file by which each kind of experiment marks its folder.
_OWNERS = {
    run_folder.RECORD: "a training run",
    SWEEP_RECORD: "a sweep",
    COMPARE_RECORD: "a comparison",
    AMC_RECORD: "a search",
}

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def claimed(outdir: files.PathLike, workers: Workers = ALONE) -> Iterator[pathlib.Path]:
    """Creates the folder if need be, and keeps other processes out of it.

    A remote folder is worked on in a local copy. Any worker but the chief gets a copy
    too, to resume from, and what it writes there is thrown away.
    """
    if workers.index or remote.is_remote(outdir):
        with remote.mirrored(
            os.path.expanduser(outdir), writes=not workers.index
        ) as copy:
            yield copy
        return
    folder = pathlib.Path(outdir).expanduser().resolve()
    if glob.has_magic(str(folder)):
        raise ValueError(
            f"TensorFlow cannot read checkpoints from a path with *, ? or [ in it, "
            f"such as {folder}. Choose another --outdir."
        )
    with files.locked(folder):
        _require_no_foreign_settings(folder)
        yield folder


def _require_no_foreign_settings(folder: pathlib.Path) -> None:
    """Refuses a folder with a user's file under a name that experiments write."""
    if any((folder / name).exists() for name in (*_OWNERS, onednn.RECORD)):
        return
    for name in (CONFIG, RECIPE):
        if (folder / name).exists():
            raise FileExistsError(
                f"{folder / name} is no experiment's own, and would be replaced. "
                "Choose another --outdir, or rename the file."
            )


def write_config(folder: pathlib.Path) -> None:
    """Saves the operative gin config, and which kernels are in use.

    gin leaves out what has not been called, such as a scorer whose results are there
    already, so the bindings of those functions follow.
    """
    text = gin.operative_config_str()
    called = _bindings(text)
    waiting = [
        binding
        for function, bindings in _bindings(gin.config_str()).items()
        if function not in called
        for binding in bindings
    ]
    if waiting:
        text += "\n".join(["", "# Bound, but not called in this start:", *waiting, ""])
    files.write(folder / CONFIG, text)
    onednn.record(folder)


def _bindings(config: str) -> dict[str, list[str]]:
    """The statements that gin has printed, by their scoped function or their macro."""
    found: dict[str, list[str]] = {}
    for match in re.finditer(r"^([\w./]+?)(?:\.\w+)? = .*(?:\n +.*)*", config, re.M):
        found.setdefault(match[1], []).append(match[0])
    return found


def refuse_results(folder: pathlib.Path, names: list[str], owner: str) -> None:
    """Refuses a folder that holds any of these files."""
    for name in names:
        if (folder / name).exists():
            raise ValueError(
                f"{folder} already holds {name}, {owner}. Nothing is ever "
                "overwritten, so choose another --outdir."
            )


def refuse_other_kinds(folder: pathlib.Path, own_record: str) -> None:
    """Refuses a folder that another kind of experiment has marked."""
    for record, owner in _OWNERS.items():
        if record != own_record:
            refuse_results(folder, [record], f"from {owner}")


@contextlib.contextmanager
def stored(
    folder: pathlib.Path, record: str, table: str, version: int
) -> Iterator[dict[str, Any]]:
    """Yields the content of an experiment's record, which is empty for a new folder.

    An error while the block takes it apart is reported as damage to the file.
    """
    refuse_other_kinds(folder, record)
    path, content = folder / record, {}
    if path.exists():
        content = files.from_json(path.read_bytes(), version, (), path)
    else:
        refuse_results(folder, [table], f"but no {record}")
    try:
        yield content
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}.") from None


def begin_or_resume(
    folder: pathlib.Path, record: run_folder.RunRecord, model: keras.Model
) -> pathlib.Path | None:
    """Describes a new run in the folder, or checks that it continues the one there.

    Returns:
        The checkpoint to resume from, or None.
    """
    refuse_other_kinds(folder, run_folder.RECORD)
    if not recovery.saved_periods(folder):
        _begin(folder, record, model)
        return None
    earlier = run_folder.RunRecord.load(folder)
    if earlier.command != record.command:
        refuse_results(folder, [run_folder.RECORD], f"from `{earlier.command}`")
    if changes := provenance.differences(earlier.settings, record.settings):
        raise ValueError(
            f"{folder} holds a run with other settings: {changes}. Only a run's "
            "length and logging may change. Use its settings, or another --outdir."
        )
    checkpoint = recovery.newest_whole(folder)
    _log.info("Resuming from %s.", checkpoint)
    # The data may have moved.
    files.write(folder / run_folder.RECORD, record.to_json())
    return checkpoint


def _begin(
    folder: pathlib.Path, record: run_folder.RunRecord, model: keras.Model
) -> None:
    # A start that was cut off leaves its record, and at most part of one checkpoint.
    ours = (folder / run_folder.RECORD).exists()
    saved = sorted(path.name for path in folder.glob("ckpt-*.index"))
    foreign = saved[1:] if ours else [*saved, run_folder.INITIAL]
    results = [run_folder.MODEL, run_folder.PLAN, *foreign]
    refuse_results(folder, results, "but no `checkpoint` file to resume from")
    if ours:
        run_folder.RunRecord.load(folder)
    files.write(folder / run_folder.RECORD, record.to_json())
    model_files.save_model(model, folder / run_folder.INITIAL)
