"""Progress bars that stay out of the way of short jobs."""

import sys
from typing import Any

import tqdm

_FORMAT = (
    "{l_bar}{bar}| {n:.0f}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"
)
_SECONDS_BEFORE_ESTIMATE = 8
_SECONDS_BEFORE_PART = 2
_SECONDS_BETWEEN_LOG_LINES = 5


class Progress(tqdm.tqdm):
    """A bar on standard error. A long job also gets one line with its time."""

    def __init__(self, title: str, total: int | None, unit: str, **options: Any):
        self._estimated = not options.get("leave", True) or options.get("disable")
        interval = 0.2 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOG_LINES
        super().__init__(
            desc=title,
            total=total,
            unit=unit,
            smoothing=0,
            bar_format=_FORMAT if total else None,
            mininterval=interval,
            **options,
        )

    def advance(self, count: float = 1) -> None:
        """Counts finished work."""
        self.update(min(count, self.total - self.n) if self.total else count)
        if self._estimated or not self.total or self.n == self.initial:
            return
        elapsed = self.format_dict["elapsed"]
        if elapsed > _SECONDS_BEFORE_ESTIMATE:
            self._estimated = True
            left = elapsed * (self.total - self.n) / (self.n - self.initial)
            self.write(
                f"Estimated time left: {self.format_interval(left)} ({self.desc}).",
                file=sys.stderr,
            )


def if_slow(title: str | None, total: int | None, unit: str) -> Progress:
    """A bar for part of a job, shown once it has taken a while, if titled."""
    options = {"delay": _SECONDS_BEFORE_PART, "leave": False, "disable": not title}
    return Progress(title or "", total, unit, **options)
