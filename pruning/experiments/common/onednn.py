"""Whether a folder's results came from oneDNN's kernels, which round differently.

TensorFlow chooses once, as it is imported, so importing this file does not do that.
"""

import dataclasses
import logging
import pathlib

from unitprune.utils import files, storage

VARIABLE = "TF_ENABLE_ONEDNN_OPTS"

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Kernels(storage.Record):
    """Whether a folder's last start used oneDNN."""

    FILE_NAME = "kernels.json"
    onednn: bool


def in_use() -> bool:
    """What TensorFlow has chosen. The variable may have changed since."""
    from unitprune.backend import keras_internals

    return keras_internals.uses_onednn()


def recorded(folder: files.PathLike) -> bool | None:
    """What the folder's last start used, if it says."""
    kernels = Kernels.find(folder)
    return None if kernels is None else kernels.onednn


def record(folder: pathlib.Path) -> None:
    """Notes this process's kernels in the folder."""
    earlier, now = recorded(folder), in_use()
    if earlier is not None and earlier != now:
        _log.warning(
            "%s was made with %s=%d, but TensorFlow has started with the other "
            "kernels, so the results will differ from an unbroken run's by rounding.",
            folder,
            VARIABLE,
            earlier,
        )
    Kernels(now).save(folder)
