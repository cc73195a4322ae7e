"""Plots of sweeps."""

import collections
import math
import pathlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from unitprune import files
from unitprune.reports.sweep_table import Point

_FORMATS = (".png", ".pdf")
_MOST_COLUMNS = 5
_LINE_STYLES = {"mean": "-", "none": "--"}


class Line(NamedTuple):
    """What one line of a panel shows."""

    method: str
    repair: str
    val_size: int


class Summary(NamedTuple):
    """A line's figure at each fraction: mean and standard deviation over its runs."""

    fractions: np.ndarray
    mean: np.ndarray
    spread: np.ndarray
    runs: int


def summarize(
    sweeps: Iterable[Sequence[Point]], figure: str
) -> dict[str, dict[Line, Summary]]:
    """Gathers one figure by layer and line. A run is one seed in one file."""
    found: Any = collections.defaultdict(lambda: collections.defaultdict(dict))
    for index, points in enumerate(sweeps):
        for point in points:
            runs = found[point.layer][Line(point.method, point.repair, point.val_size)]
            runs.setdefault((index, point.seed), {})[point.fraction] = getattr(
                point, figure
            )
    return {
        layer: {line: _summary(list(runs.values())) for line, runs in lines.items()}
        for layer, lines in found.items()
    }


def _summary(runs: list[dict[float, float]]) -> Summary:
    """Runs that were measured at different fractions are interpolated to them all."""
    fractions = np.array(sorted({fraction for run in runs for fraction in run}))
    values = [
        np.interp(fractions, sorted(run), [run[x] for x in sorted(run)], np.nan, np.nan)
        for run in runs
    ]
    return Summary(fractions, np.nanmean(values, 0), np.nanstd(values, 0), len(runs))


def plot_sweeps(
    sweeps: Sequence[Sequence[Point]], path: files.PathLike, split: str = "test"
) -> None:
    """Saves loss and accuracy against the fraction pruned, a panel for each layer.

    Args:
        sweeps: As `sweep_table.read` gives them.
        path: A .png or .pdf file.
        split: "test" or "train".
    """
    path = pathlib.Path(path)
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"A plot must be a {' or '.join(_FORMATS)} file, not {path}.")
    # Names are text: a `$` in one must not start a formula.
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = _draw(sweeps, split)
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.atomic(path) as scratch:
            figure.savefig(scratch, dpi=110)


def _draw(sweeps: Sequence[Sequence[Point]], split: str) -> Figure:
    losses, accuracies = (summarize(sweeps, f"{split}_{x}") for x in ("loss", "acc"))
    lines = list(dict.fromkeys(line for panel in losses.values() for line in panel))
    columns = min(len(losses), _MOST_COLUMNS)
    bands = math.ceil(len(losses) / columns)
    figure = Figure((3.1 * columns + 2.8, 5.6 * bands), layout="constrained")
    handles = {}
    for index, layer in enumerate(losses):
        band, column = divmod(index, columns)
        place = 2 * band * columns + column + 1
        top = figure.add_subplot(2 * bands, columns, place, title=layer)
        bottom = figure.add_subplot(2 * bands, columns, place + columns, sharex=top)
        for line in losses[layer]:
            style = _style(line, lines)
            handles[line] = _curve(top, losses[layer][line], 1, style)
            _curve(bottom, accuracies[layer][line], 100, style)
        bottom.set_xlabel("Fraction pruned")
        if column == 0:
            top.set_ylabel(f"{split.title()} loss")
            bottom.set_ylabel(f"{split.title()} accuracy (%)")
    runs = max(summary.runs for panel in losses.values() for summary in panel.values())
    figure.legend(
        list(handles.values()),
        [_label(line, lines) for line in handles],
        loc="outside right upper",
        title=f"Mean ± 1 s.d. of {runs} runs" if runs > 1 else None,
        frameon=False,
    )
    return figure


def _style(line: Line, lines: list[Line]) -> dict[str, Any]:
    """A colour for each scorer, and a dash pattern for each repair."""
    hues = list(dict.fromkeys((each.method, each.val_size) for each in lines))
    palette = matplotlib.colormaps["tab10" if len(hues) <= 10 else "tab20"]
    return {
        "color": palette(hues.index((line.method, line.val_size)) % palette.N),
        "linestyle": _LINE_STYLES.get(line.repair, ":"),
    }


def _curve(axes: Any, summary: Summary, scale: float, style: dict[str, Any]) -> Any:
    mean, spread = scale * summary.mean, scale * summary.spread
    low, high = mean - spread, mean + spread
    axes.fill_between(
        summary.fractions, low, high, color=style["color"], alpha=0.1, lw=0
    )
    axes.grid(alpha=0.3)
    marker = "o" if len(mean) == 1 else None
    return axes.plot(summary.fractions, mean, linewidth=1.3, marker=marker, **style)[0]


def _label(line: Line, lines: list[Line]) -> str:
    label = line.method if line.repair == "none" else f"{line.method} + {line.repair}"
    one_size = len({each.val_size for each in lines}) == 1
    return label if one_size else f"{label}, {line.val_size} examples"
