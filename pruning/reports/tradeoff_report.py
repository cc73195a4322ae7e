"""The table and the chart of `tradeoff()`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from unitprune.reports import tables
from unitprune.reports.report import Report
from unitprune.utils import files


@dataclasses.dataclass(frozen=True, repr=False)
class TradeoffReport:
    """The reports of one model at several budgets, side by side."""

    reports: Sequence[Report]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """Each budget's `keep_macs`, `keep_params`, `speedup`, `agreement`, `metric`.

        The shares are those that were reached. The agreement is the lowest output's,
        and the metric is the first output's, or None without validation data.
        """
        return [
            {
                "keep_macs": report.after.macs / report.before.macs,
                "keep_params": report.after.params / report.before.params,
                "speedup": report.before.latency_ms / report.after.latency_ms,
                "agreement": min(each.value for each in report.agreements),
                "metric": report.after.metric,
            }
            for report in self.reports
        ]

    def table(self) -> tuple[list[str], list[list[str]]]:
        """The headers, and the cells of each row. The full model's row is the first."""
        first = self.reports[0]
        full = dict.fromkeys(self.rows[0], 1.0) | {"metric": first.before.metric}
        headers = ["MACs", "Parameters", "Speed-up", "Agreement"]
        cells = [
            [
                f"{row['keep_macs']:.1%}",
                f"{row['keep_params']:.1%}",
                f"{row['speedup']:.2f}",
                f"{row['agreement']:.1%}",
                *([f"{row['metric']:.4g}"] if first.metric_name else []),
            ]
            for row in (full, *self.rows)
        ]
        return [*headers, *filter(None, [first.metric_name])], cells

    def notes(self) -> list[str]:
        """How the figures were measured."""
        first = self.reports[0]
        notes = [
            f"Agreement is measured on {first.held_out:,} held-out examples.",
            f"Speed is measured here, in {first.runtime} at batch {first.batch_size}.",
        ]
        if count := first.judgement.validated:
            notes.append(
                f"The {first.metric_name} is on {count:,} validation examples."
            )
        return notes

    def __repr__(self) -> str:
        return "\n\n".join([tables.table(*self.table(), 0), "\n".join(self.notes())])

    def _repr_html_(self) -> str:
        from unitprune.reports import page  # Matplotlib is slow to import.

        return page.tradeoff_section(self)

    def save(self, path: files.PathLike) -> None:
        """Writes one HTML page with the table and the chart."""
        from unitprune.reports import page

        title = f"{self.reports[0].model_name}, at several budgets"
        files.write(path, page.document(title, page.tradeoff_section(self)))
