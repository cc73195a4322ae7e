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
    from unitprune.reports.tradeoff_report import TradeoffReport

Pairs = dict[str, tuple[Any, Any]]

_PLAIN_TEXT: Any = {"text.parse_math": False}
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


def document(title: str, body: str) -> str:
    """A whole page."""
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{html.escape(title)}</title></head>\n"
        f'<body style="margin: 2rem">{body}</body></html>\n'
    )


def section(report: "Report") -> str:
    """The report alone, as a notebook shows it."""
    figures = report.comparison()
    verdict = [
        f"<p><strong>{title}:</strong> {html.escape(text)}</p>"
        for title, text in report.verdict()
    ]
    parts = [*verdict, _ratios("", figures), _bars(figures), _list(report.notes())]
    for title, sizes in report.sizes().items():
        chart = _bars(sizes) if any(after for _, after in sizes.values()) else ""
        parts += [f"<h3>{title}</h3>", chart, _ratios("Name", sizes)]
    return _section(f"{report.model_name}, pruned", parts)


def tradeoff_section(tradeoff: "TradeoffReport") -> str:
    """Several budgets' figures alone, as a notebook shows them."""
    title = f"{tradeoff.reports[0].model_name}, at several budgets"
    parts = [_table(*tradeoff.table()), _curves(tradeoff), _list(tradeoff.notes())]
    return _section(title, parts)


def _section(title: str, parts: Sequence[str]) -> str:
    heading = f'{_STYLE}<div class="unitprune">\n<h2>{html.escape(title)}</h2>'
    return "\n".join([heading, *parts, "</div>"])


def _list(sentences: Sequence[str]) -> str:
    return f"<ul>{''.join(f'<li>{html.escape(each)}</li>' for each in sentences)}</ul>"


def _ratios(title: str, pairs: Pairs) -> str:
    return _table((title, *tables.RATIO_HEADERS), tables.ratio_rows(pairs))


def _table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "".join(
            ["<tr>", *(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells), "</tr>"]
        )

    body = "".join(row("td", cells) for cells in rows)
    return f"<table>{row('th', headers)}{body}</table>"


@matplotlib.rc_context(_PLAIN_TEXT)
def _bars(pairs: Pairs) -> str:
    """Each figure as a share of the full model's, so that small ones show too."""
    shares = {name: 100 * new / old for name, (old, new) in pairs.items() if old}
    if not shares:
        return ""
    figure = Figure((7, 0.8 + 0.24 * len(shares)), layout="constrained")
    axes, label = figure.subplots(), "Share of the full model's (%)"
    axes.barh(list(shares), 100, color=_FULL)
    axes.barh(list(shares), list(shares.values()), 0.55, color=_KEPT)
    axes.set(xlabel=label, ylim=(len(shares) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    return _image(figure, label)


@matplotlib.rc_context(_PLAIN_TEXT)
def _curves(tradeoff: "TradeoffReport") -> str:
    """A panel each for the agreement, the metric and the speed-up, against the MACs."""
    first, rows = tradeoff.reports[0], tradeoff.rows
    panels = {"Agreement (%)": [100, *(100 * row["agreement"] for row in rows)]}
    if first.metric_name:
        panels[first.metric_name] = [first.before.metric, *(x["metric"] for x in rows)]
    panels["Speed-up"] = [1, *(row["speedup"] for row in rows)]
    shares = [100, *(100 * row["keep_macs"] for row in rows)]
    figure = Figure((2.7 * len(panels), 2.7), layout="constrained")
    for axes, (title, values) in zip(
        figure.subplots(1, len(panels)), panels.items(), strict=True
    ):
        axes.plot(
            *zip(*sorted(zip(shares, values, strict=True)), strict=True),
            "o-",
            color=_KEPT,
        )
        axes.set(xlabel="MACs kept (%)", title=title, xlim=(105, 0))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color=_FULL, linewidth=0.5)
    return _image(
        figure, "Agreement, metric and speed-up against the MACs that are kept"
    )


def _image(figure: Figure, label: str) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    encoded = base64.b64encode(image.getvalue()).decode()
    return f'<img alt="{html.escape(label)}" src="data:image/svg+xml;base64,{encoded}">'
