"""Progress bars that stay out of the way of short jobs."""

import re
import sys
import time
from typing import Any

import tqdm

_FIGURES = "{n:.0f}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"
_SECONDS_BEFORE_ESTIMATE = 8
_SECONDS_BEFORE_PART = 2
_SECONDS_BETWEEN_LOG_LINES = 20


class _LogLines:
    """Standard error where it is no terminal: whole lines, and none twice in a row."""

    def __init__(self) -> None:
        self._last = ""

    def write(self, text: str) -> None:
        line = re.sub(r"\x1b\[A", "", text).strip()
        if line and line != self._last:
            self._last = line
            print(line, file=sys.stderr, flush=True)


class Progress(tqdm.tqdm):
    """A bar on standard error. A long job also gets one line with its time.

    Rates and estimates leave out the first piece of work, which includes compiling.
    """

    def __init__(self, title: str, total: int | None, unit: str, **options: Any):
        self._estimated = not options.get("leave", True) or options.get("disable")
        self._first: tuple[float, float] | None = None
        bar, interval = "{l_bar}{bar}| ", 0.2
        if not sys.stderr.isatty():
            bar, interval = "{desc}: ", _SECONDS_BETWEEN_LOG_LINES
            options = {**options, "file": _LogLines(), "maxinterval": 2 * interval}
        super().__init__(
            desc=title,
            total=total,
            unit=unit,
            bar_format=bar + _FIGURES if total else None,
            mininterval=interval,
            **options,
        )

    @property
    def format_dict(self) -> dict[str, Any]:
        """What tqdm shows, with our own rate. It takes `initial=n` for no rate."""
        return {**super().format_dict, "rate": self._rate(), "initial": self.n}

    def _rate(self) -> float | None:
        if self._first is None:
            return None
        count, seconds = self.n - self._first[0], time.monotonic() - self._first[1]
        return count / seconds if count and seconds else None

    def advance(self, count: float = 1) -> None:
        """Counts finished work."""
        self.update(min(count, self.total - self.n) if self.total else count)
        self._first = self._first or (self.n, time.monotonic())
        if self._estimated or not self.total:
            return
        is_due = time.monotonic() - self._first[1] > _SECONDS_BEFORE_ESTIMATE
        if is_due and (rate := self._rate()):
            self._estimated = True
            left = self.format_interval((self.total - self.n) / rate)
            self.write(f"Estimated time left: {left} ({self.desc}).", file=sys.stderr)


def if_slow(title: str | None, total: int | None, unit: str) -> Progress:
    """A bar for part of a job, shown once it has taken a while, if titled."""
    options = {"delay": _SECONDS_BEFORE_PART, "leave": False, "disable": not title}
    return Progress(title or "", total, unit, **options)
