"""Writes tagged values to TensorBoard and to a text file."""

import pathlib
import time
from collections.abc import Mapping
from typing import Any

from unitprune.training.summaries import Summaries
from unitprune.utils import files

FILE = "sparsification.log"
_LINES_BETWEEN_FLUSHES = 20_000


class Log:
    """A log in a folder. Without a folder it drops everything.

    Args:
        folder: Where `sparsification.log` goes, and TensorBoard's files too.
        summaries: Where TensorBoard's go instead.
    """

    def __init__(
        self, folder: files.PathLike | None, summaries: Summaries | None = None
    ) -> None:
        self.folder = None if folder is None else pathlib.Path(folder).expanduser()
        self._summaries = summaries
        self._lines: list[str] = []

    def write(
        self, step: float, values: Mapping[str, Any], whole_step: int | None = None
    ) -> None:
        """Notes values. If `step` is no integer, TensorBoard gets `whole_step`."""
        if self.folder is None:
            return
        self._summaries = self._summaries or Summaries(self.folder)
        place, now = int(step) if whole_step is None else whole_step, time.time()
        for tag, value in values.items():
            self._lines.append(f"python {tag} [{step} - {now}]: {value}\n")
            if isinstance(value, int | float):
                self._summaries.scalars(place, {tag: float(value)})
            else:
                self._summaries.text(tag, str(value), place)
        if len(self._lines) > _LINES_BETWEEN_FLUSHES:
            self.flush()

    def flush(self) -> None:
        """Puts all that was noted on the disk."""
        if self.folder is None or self._summaries is None:
            return
        self._summaries.flush()
        path = self.folder / FILE
        with files.writing(path), path.open("a", encoding="utf-8") as file:
            file.writelines(self._lines)
        self._lines.clear()
