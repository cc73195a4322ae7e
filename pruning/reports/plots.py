"""Plots of sweeps and comparisons."""

import collections
import math
import pathlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from unitprune.reports import compare_summary
from unitprune.reports.compare_table import Row
from unitprune.reports.sweep_table import Point
from unitprune.utils import files

_FORMATS = (".png", ".pdf")
_MOST_COLUMNS = 5
# Dashes and markers tell lines apart in grey too.
_LINE_STYLES = {"none": "--", "refit": ":"}
_DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
_MARKERS = "os^DvPX*<>ph"
_MOST_MARKERS = 6
_SETTINGS: Any = {
    "text.parse_math": False,  # Names are text: a `$` in one must not start a formula.
    "pdf.fonttype": 42,  # TrueType. Publishers refuse the default, Type 3.
}


class Line(NamedTuple):
    """What one line of a panel shows. Lines of one `method` share a colour."""

    method: str
    repair: str


class Measurement(NamedTuple):
    """One measurement on a line. The measurements of different runs are averaged."""

    panel: str
    line: Line
    run: Hashable
    x: float
    loss: float
    accuracy: float


class Summary(NamedTuple):
    """A line's figure at each x: its runs' mean and sample standard deviation."""

    x: np.ndarray
    mean: np.ndarray
    spread: np.ndarray
    runs: int


def sweep_measurements(
    sweeps: Sequence[Sequence[Point]], split: str
) -> list[Measurement]:
    """A panel for each layer. A run is one seed in one file."""
    one_size = len({point.val_size for points in sweeps for point in points}) == 1
    return [
        Measurement(
            p.layer,
            Line(
                p.method if one_size else f"{p.method} ({p.val_size} examples)",
                p.repair.lower(),
            ),
            (index, p.seed),
            p.fraction,
            getattr(p, f"{split}_loss"),
            getattr(p, f"{split}_acc"),
        )
        for index, points in enumerate(sweeps)
        for p in points
    ]


def plot_sweeps(
    sweeps: Sequence[Sequence[Point]], path: files.PathLike, split: str = "test"
) -> None:
    """Saves loss and accuracy against the fraction pruned, a panel for each layer.

    Args:
        sweeps: As `sweep_table.read` gives them.
        path: A .png or .pdf file.
        split: "test" or "train".
    """
    measurements = sweep_measurements(sweeps, split)
    unpruned = [each for each in measurements if not each.x]
    save(lambda: _draw(measurements, unpruned, "Fraction pruned", split), path)


def plot_comparisons(tables: Sequence[Sequence[Row]], path: files.PathLike) -> None:
    """Saves loss and accuracy against the MACs removed.

    Each repair gets a panel, and another for each kind and length of training.
    """
    pruned, unpruned = list[Measurement](), list[Measurement]()
    for run, rows in compare_summary.by_run(tables).items():
        for row in compare_summary.over_seeds(rows):
            is_whole = compare_summary.is_unpruned(row)
            (unpruned if is_whole else pruned).append(
                Measurement(
                    _panel(row),
                    Line(f"{row.method}, {row.allocation}", ""),
                    run,
                    1 - row.keep_macs,
                    row.test_loss,
                    row.test_acc,
                )
            )
    if not pruned:
        raise ValueError("The comparison has no pruned model yet. Run it again.")
    save(lambda: _draw(pruned, unpruned, "Fraction of MACs pruned", "test"), path)


def _panel(row: Row) -> str:
    repair = f"Repair: {row.repair.lower()}"
    if not row.finetune_epochs:
        return repair
    training = f"{row.retraining}, {row.finetune_epochs} epoch(s)"
    return f"{repair}\n{training}" if row.retraining == "finetune" else training


def summarize(
    measurements: Iterable[Measurement], figure: str
) -> dict[str, dict[Line, Summary]]:
    """Gathers the "loss" or the "accuracy" by panel and line."""
    found: Any = collections.defaultdict(lambda: collections.defaultdict(dict))
    for measurement in measurements:
        runs = found[measurement.panel][measurement.line]
        runs.setdefault(measurement.run, {})[measurement.x] = getattr(
            measurement, figure
        )
    return {
        panel: {line: _summary(list(runs.values())) for line, runs in lines.items()}
        for panel, lines in found.items()
    }


def _summary(runs: list[dict[float, float]]) -> Summary:
    """Runs that were measured at different places are interpolated to them all."""
    places = np.array(sorted({x for run in runs for x in run}))
    values = [
        np.interp(places, sorted(run), [run[x] for x in sorted(run)], np.nan, np.nan)
        for run in runs
    ]
    measured = np.ma.masked_invalid(values)
    spread = measured.std(axis=0, ddof=1).filled(0)  # One run alone has no band.
    return Summary(places, np.nanmean(values, 0), spread, len(runs))


def save(draw: Callable[[], Figure], path: files.PathLike) -> None:
    """Draws a figure, and saves it as a .png or .pdf file."""
    path = pathlib.Path(path)
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"A plot must be a {' or '.join(_FORMATS)} file, not {path}.")
    with matplotlib.rc_context(_SETTINGS):
        figure = draw()
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.atomic(path) as scratch:
            figure.savefig(scratch, dpi=110)


def _draw(
    measurements: list[Measurement], unpruned: list[Measurement], label: str, split: str
) -> Figure:
    losses, accuracies = (summarize(measurements, x) for x in ("loss", "accuracy"))
    lines = list(dict.fromkeys(line for panel in losses.values() for line in panel))
    columns = min(len(losses), _MOST_COLUMNS)
    bands = math.ceil(len(losses) / columns)
    figure = Figure((3.1 * columns + 2.8, 5.6 * bands), layout="constrained")
    handles = {}
    for index, panel in enumerate(losses):
        band, column = divmod(index, columns)
        place = 2 * band * columns + column + 1
        top = figure.add_subplot(2 * bands, columns, place, title=panel)
        bottom = figure.add_subplot(2 * bands, columns, place + columns, sharex=top)
        for line in losses[panel]:
            style = _style(line, lines)
            handles[line] = _curve(top, losses[panel][line], 1, style)
            _curve(bottom, accuracies[panel][line], 100, style)
        if unpruned:
            whole = _level(top, [each.loss for each in unpruned])
            _level(bottom, [100 * each.accuracy for each in unpruned])
        bottom.set_xlabel(label)
        if column == 0:
            top.set_ylabel(f"{split.title()} loss")
            bottom.set_ylabel(f"{split.title()} accuracy (%)")
    runs = max(summary.runs for panel in losses.values() for summary in panel.values())
    labels = [f"{m} + {r}" if r not in ("", "none") else m for m, r in handles]
    figure.legend(
        [*handles.values(), *([whole] if unpruned else [])],
        [*labels, *(["unpruned"] if unpruned else [])],
        handlelength=3.2,
        loc="outside right upper",
        title=f"Mean ± 1 s.d. of {runs} runs" if runs > 1 else None,
        frameon=False,
    )
    return figure


def _style(line: Line, lines: list[Line]) -> dict[str, Any]:
    """A colour and a marker for each method. Dashes show repairs, or else methods."""
    methods = list(dict.fromkeys(each.method for each in lines))
    palette = matplotlib.colormaps["tab10" if len(methods) <= 10 else "tab20"]
    index = methods.index(line.method)
    usual = "-" if line.repair else _DASHES[index % len(_DASHES)]
    return {
        "color": palette(index % palette.N),
        "marker": _MARKERS[index % len(_MARKERS)],
        "linestyle": _LINE_STYLES.get(line.repair, usual),
    }


def _level(axes: Any, values: list[float]) -> Any:
    return axes.axhline(np.mean(values), color="black", linewidth=0.8, zorder=1)


def _curve(axes: Any, summary: Summary, scale: float, style: dict[str, Any]) -> Any:
    mean, spread = scale * summary.mean, scale * summary.spread
    low, high = mean - spread, mean + spread
    axes.fill_between(summary.x, low, high, color=style["color"], alpha=0.1, lw=0)
    axes.grid(alpha=0.3)
    marks = {"markersize": 4, "markevery": math.ceil(len(mean) / _MOST_MARKERS)}
    return axes.plot(summary.x, mean, linewidth=1.3, **marks, **style)[0]
