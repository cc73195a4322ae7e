"""Whether a folder's results came from oneDNN's kernels, which round differently.

TensorFlow chooses once, as it is imported, so importing this file does not do that.
"""

import logging
import pathlib

from unitprune.utils import files

VARIABLE = "TF_ENABLE_ONEDNN_OPTS"
RECORD = "kernels.json"
_VERSION = 1

_log = logging.getLogger(__name__)


def in_use() -> bool:
    """What TensorFlow has chosen. The variable may have changed since."""
    # This has no public name.
    from tensorflow.python.util import _pywrap_util_port

    return bool(_pywrap_util_port.IsMklEnabled())


def recorded(folder: files.PathLike) -> bool | None:
    """What the folder's last start used, if it says."""
    path = pathlib.Path(folder, RECORD)
    if not path.is_file():
        return None
    return bool(
        files.from_json(path.read_bytes(), _VERSION, ["onednn"], path)["onednn"]
    )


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
    files.write(folder / RECORD, files.to_json({"onednn": now}, _VERSION))
