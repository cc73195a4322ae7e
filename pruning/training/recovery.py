"""Finds the checkpoint that a run goes on from, past any that are damaged."""

import logging
import pathlib
import re
import time

import tensorflow as tf

from unitprune.models import remote
from unitprune.utils import files

# `tf.train.CheckpointManager` lists its checkpoints in this file.
_STATE = "checkpoint"

_log = logging.getLogger(__name__)


def saved_periods(folder: pathlib.Path) -> list[int]:
    """The numbers of the checkpoints whose saves came to an end, in rising order."""
    if not (folder / _STATE).is_file():
        return []
    try:
        state = tf.train.get_checkpoint_state(str(folder))
    except ValueError:  # The file is empty.
        state = None
    listed = [*state.all_model_checkpoint_paths] if state else []
    newest = _numbers([state.model_checkpoint_path] if state else [])
    # The list may itself be cut short.
    found = _numbers([*listed, *(path.stem for path in folder.glob("ckpt-*.index"))])
    return sorted(n for n in found | newest if n <= max(newest, default=n))


def _numbers(names: list[str]) -> set[int]:
    return {int(x[1]) for name in names if (x := re.search(r"ckpt-(\d+)$", name))}


def newest_whole(folder: pathlib.Path) -> pathlib.Path:
    """The newest saved checkpoint of which every value can be read."""
    damaged: list[str] = []
    for period in reversed(saved_periods(folder)):
        checkpoint = folder / f"ckpt-{period}"
        address = remote.address(checkpoint)
        if damaged and isinstance(address, str):  # A local copy has only the newest.
            remote.fetch(address.rpartition("/")[0], folder, checkpoint.name)
        if _is_whole(checkpoint):
            if damaged:
                _log.warning("Damaged, and so passed over: %s.", ", ".join(damaged))
            return checkpoint
        damaged.append(checkpoint.name)
    raise ValueError(
        f"Every checkpoint in {folder} is damaged or missing: {', '.join(damaged)}. "
        "Restore the files of one, or start again in another --outdir."
    )


def _is_whole(checkpoint: pathlib.Path) -> bool:
    try:
        reader = tf.train.load_checkpoint(str(checkpoint))
        names = reader.get_variable_to_shape_map()
        for name in names:
            reader.get_tensor(name)  # This verifies its checksum.
    except (tf.errors.OpError, IndexError, RuntimeError, ValueError):
        return False
    return bool(names)


def make_newest(checkpoint: pathlib.Path) -> None:
    """Has the folder name this checkpoint as its newest, unless it already does."""
    folder, (number,) = checkpoint.parent, _numbers([checkpoint.name])
    path, periods = folder / _STATE, saved_periods(folder)
    if periods[-1] == number and f'"{checkpoint.name}"' in path.read_text():
        return
    names = [f"ckpt-{period}" for period in periods if period <= number]
    # Without a time, the manager would never delete a checkpoint.
    state = tf.compat.v1.train.generate_checkpoint_state_proto(
        str(folder), names[-1], names, [time.time()] * len(names)
    )
    files.write(path, str(state))
