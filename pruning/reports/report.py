"""The report of `prune()`: plain data that prints, shows in a notebook and saves."""

import dataclasses
from typing import NamedTuple

from unitprune import checks, files
from unitprune.reports import tables


class Figures(NamedTuple):
    """One model's size and speed, and its metric on the validation data."""

    macs: int
    params: int
    file_bytes: int | None
    latency_ms: float
    metric: float | None


class Width(NamedTuple):
    """A group's units before and after, and why it could lose none, if so."""

    name: str
    before: int
    after: int
    locked: str | None


class Agreement(NamedTuple):
    """How often an output decides as the full model's does, on held-out examples.

    For a regression it is the share of the variance that is explained. It is None
    if there were too few examples to hold any out.
    """

    output: str
    kind: str
    value: float | None

    def __str__(self) -> str:
        subject = f"Output {self.output!r} ({self.kind})"
        if self.value is None:
            return f"{subject}: too few examples to measure the agreement."
        if self.kind == "regression":
            return f"{subject} explains {self.value:.1%} of the full model's variance."
        return f"{subject} agrees with the full model {self.value:.1%} of the time."


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """A pruned model beside the full one.

    Attributes:
        model_name: The model's name.
        method: The scorer, allocation and repair, in words.
        before: The full model's figures.
        after: The pruned model's.
        batch_size: The batch that the latency is for.
        runtime: Where that was measured.
        metric_name: The metric, if there was validation data.
        agreements: One for each output.
        fitted: The number of examples that were fitted on.
        held_out: The number of others, which measured the agreements.
        widths: One for each group.
        uncounted: Layers whose MACs are not known, and are left out.
    """

    model_name: str
    method: str
    before: Figures
    after: Figures
    batch_size: int
    metric_name: str | None
    agreements: tuple[Agreement, ...]
    fitted: int
    held_out: int
    widths: tuple[Width, ...]
    uncounted: tuple[str, ...]
    runtime: str = "keras"

    def comparison(self) -> dict[str, tuple[float, float]]:
        """Each figure that was measured, by its title: before and after."""
        where = "" if self.runtime == "keras" else f", {self.runtime}"
        latency = f"Latency (ms, batch {self.batch_size}{where})"
        titles = (
            "MACs",
            "Parameters",
            "File size (bytes)",
            latency,
            f"Validation {self.metric_name}",
        )
        return {
            title: (old, new)
            for title, old, new in zip(titles, self.before, self.after, strict=True)
            if old is not None and new is not None
        }

    def notes(self) -> list[str]:
        """The sentences under the tables."""
        notes = [
            f"Fitted on {self.fitted:,} examples, with {self.held_out:,} held out; "
            f"{self.method}.",
            *map(str, self.agreements),
            *(
                f"All units of {w.name} stay: {w.locked}."
                for w in self.widths
                if w.locked
            ),
        ]
        if self.uncounted:
            notes.append(f"The MACs leave out: {checks.listing(self.uncounted)}.")
        return notes

    def width_rows(self) -> list[list[str]]:
        """The rows of the table of widths, for the groups that were not locked."""
        return tables.ratio_rows(
            {w.name: (w.before, w.after) for w in self.widths if not w.locked}
        )

    def __repr__(self) -> str:
        return "\n\n".join(
            [
                tables.table(("Units", *tables.RATIO_HEADERS), self.width_rows()),
                tables.table(
                    ("", *tables.RATIO_HEADERS), tables.ratio_rows(self.comparison())
                ),
                "\n".join(self.notes()),
            ]
        )

    def _repr_html_(self) -> str:
        from unitprune.reports import page  # Matplotlib is slow to import.

        return page.section(self)

    def save(self, path: files.PathLike) -> None:
        """Writes one HTML page with charts, which needs no other file."""
        from unitprune.reports import page

        files.write(path, page.document(self))
