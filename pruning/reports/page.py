"""A report as HTML. Every name in it is escaped, and its charts are embedded."""

import base64
import html
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import matplotlib
from matplotlib.figure import Figure

from unitprune.reports import tables

if TYPE_CHECKING:
    from unitprune.reports.report import Report

_FULL, _KEPT = "#d0d5db", "#1f6fb2"
_STYLE = """<style>
.unitprune { font-family: system-ui, sans-serif; max-width: 46rem; }
.unitprune table { border-collapse: collapse; margin: 1rem 0; }
.unitprune th, .unitprune td {
  padding: .2rem .8rem; text-align: right; border-bottom: 1px solid #8884;
  font-variant-numeric: tabular-nums;
}
.unitprune tr > :first-child { text-align: left; }
.unitprune img { max-width: 100%; display: block; }
</style>"""


def document(report: "Report") -> str:
    """A whole page."""
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{html.escape(report.model_name)}, pruned</title></head>\n"
        f'<body style="margin: 2rem">{section(report)}</body></html>\n'
    )


def section(report: "Report") -> str:
    """The report alone, as a notebook shows it."""
    figures = report.comparison()
    shares = {
        title: (100, 100 * new / old) for title, (old, new) in figures.items() if old
    }
    widths = {
        width.name: (width.before, width.after)
        for width in report.widths
        if not width.locked
    }
    verdict = "".join(
        f"<p><strong>{title}:</strong> {html.escape(text)}</p>"
        for title, text in report.verdict()
    )
    notes = "".join(f"<li>{html.escape(note)}</li>" for note in report.notes())
    return "\n".join(
        [
            f'{_STYLE}<div class="unitprune">',
            f"<h2>{html.escape(report.model_name)}, pruned</h2>",
            verdict,
            _table("", tables.ratio_rows(figures)),
            _chart(shares, "Share of the full model's figure (%)"),
            f"<ul>{notes}</ul><h3>Widths</h3>",
            _chart(widths, "Units"),
            _table("Group", report.width_rows()),
            "</div>",
        ]
    )


def _table(title: str, rows: Sequence[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "".join(
            ["<tr>", *(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells), "</tr>"]
        )

    head = row("th", (title, *tables.RATIO_HEADERS))
    return f"<table>{head}{''.join(row('td', cells) for cells in rows)}</table>"


def _chart(pairs: dict[str, tuple[Any, Any]], label: str) -> str:
    """Bars of the pruned model's figures, over those of the full one."""
    if not pairs:
        return ""
    image = io.BytesIO()
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure((7, 1.2 + 0.24 * len(pairs)), layout="constrained")
        axes = figure.subplots()
        before, after = zip(*pairs.values(), strict=True)
        axes.barh(list(pairs), before, color=_FULL, label="Full")
        axes.barh(list(pairs), after, 0.55, color=_KEPT, label="Pruned")
        axes.set(xlabel=label, ylim=(len(pairs) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside upper right", ncols=2, frameon=False)
        figure.savefig(image, format="svg", metadata={"Date": None})
    encoded = base64.b64encode(image.getvalue()).decode()
    return f'<img alt="{html.escape(label)}" src="data:image/svg+xml;base64,{encoded}">'
