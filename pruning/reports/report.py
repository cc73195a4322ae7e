"""The report of `prune()`: plain data that prints, shows in a notebook and saves."""

import dataclasses
from typing import Any, NamedTuple

from unitprune.methods.evaluation.agreement import Agreement
from unitprune.methods.evaluation.judge import Judgement
from unitprune.reports import tables
from unitprune.utils import checks, files


class Figures(NamedTuple):
    """One model's size and speed, its validation metric, and any flash and RAM."""

    macs: int
    params: int
    file_bytes: int | None
    latency_ms: float
    metric: float | None
    flash: int | None = None
    ram: int | None = None


class Width(NamedTuple):
    """A group's units before and after, and why it could lose none, if so."""

    name: str
    before: int
    after: int
    locked: str | None


class Rank(NamedTuple):
    """A layer that is split: its full rank, and the rank of the split."""

    name: str
    before: int
    after: int


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """A pruned model beside the full one.

    Attributes:
        model_name: The model's name.
        asked: The budget, in words.
        method: The scorer, allocation and repair, in words.
        before: The full model's figures.
        after: The pruned model's.
        batch_size: The batch that the latency is for.
        runtime: Where that was measured.
        judgement: What the pruned model has lost.
        fitted: The number of examples that were fitted on.
        widths: One for each group that is not in a dropped block.
        ranks: One for each layer that is split.
        dropped: The blocks that are dropped.
        uncounted: Layers whose MACs are not known, and are left out.
        whole_layers: Why each layer that could not be opened stays whole.
        stopped: What ended a search, or undid a step, in sentences.
        ram_is_estimate: Whether RAM comes from the graph, for want of `tflite-micro`.
    """

    model_name: str
    asked: str
    method: str
    before: Figures
    after: Figures
    batch_size: int
    judgement: Judgement
    fitted: int
    widths: tuple[Width, ...]
    uncounted: tuple[str, ...]
    runtime: str = "keras"
    ranks: tuple[Rank, ...] = ()
    dropped: tuple[str, ...] = ()
    whole_layers: tuple[str, ...] = ()
    stopped: tuple[str, ...] = ()
    ram_is_estimate: bool = False

    @property
    def agreements(self) -> tuple[Agreement, ...]:
        """Each output's agreement with the full model, on held-out examples."""
        return self.judgement.agreements

    @property
    def held_out(self) -> int:
        """The number of those examples."""
        return self.judgement.held_out

    @property
    def metric_name(self) -> str | None:
        """The first output's metric, if there was validation data."""
        return self.judgement.metric_name

    def judged_anew(
        self, judgement: Judgement, step: str, stopped: str | None
    ) -> "Report":
        """The report after a further `step`, which changed only the weights."""
        before, after = judgement.first_metric
        return dataclasses.replace(
            self,
            method=f"{self.method}, {step}",
            before=self.before._replace(metric=before),
            after=self.after._replace(metric=after),
            judgement=judgement,
            stopped=(*self.stopped, stopped) if stopped else self.stopped,
        )

    def verdict(self) -> list[tuple[str, str]]:
        """What was asked, reached and lost, and what stopped a search, by title."""
        before, after, judgement = self.before, self.after, self.judgement
        reached = (
            f"{after.macs / (before.macs or 1):.1%} of the MACs and "
            f"{after.params / (before.params or 1):.1%} of the parameters, at "
            f"{before.latency_ms / after.latency_ms:.2f} times the speed."
        )
        if after.flash and after.ram:
            about = "an estimated " * self.ram_is_estimate
            reached += f" It needs {after.flash:,} bytes of flash and "
            reached += f"{about}{after.ram:,} of RAM."
        lost = [
            *(
                f"On {judgement.validated:,} validation examples, {x}."
                for x in judgement.changes
            ),
            *(f"On {self.held_out:,} held-out examples, {x}." for x in self.agreements),
        ]
        if any(agreement.is_damaged for agreement in self.agreements):
            lost.append(
                "That is a large change. Check it on your task before you use this "
                "model; keeping more, or fine-tuning, will lessen it."
            )
        return [
            ("Asked", f"{self.asked}."),
            ("Reached", reached),
            *(("Lost", sentence) for sentence in lost),
            *(("Stopped", sentence) for sentence in self.stopped),
        ]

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
            "Flash (bytes, int8)",
            f"RAM (bytes, int8{', estimated' * self.ram_is_estimate})",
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
            *(
                f"All units of {w.name} stay: {w.locked}."
                for w in self.widths
                if w.locked
            ),
            *self.whole_layers,
        ]
        if self.uncounted:
            notes.append(f"The MACs leave out: {checks.listing(self.uncounted)}.")
        return notes

    def sizes(self) -> dict[str, dict[str, tuple[int, int]]]:
        """By kind of edit, each size before and after, by name. A block's is 1 or 0."""
        found = {
            "Units": {w.name: (w.before, w.after) for w in self.widths if not w.locked},
            "Rank of split layers": {x.name: (x.before, x.after) for x in self.ranks},
            "Dropped blocks": dict.fromkeys(self.dropped, (1, 0)),
        }
        return {title: sizes for title, sizes in found.items() if sizes}

    def __repr__(self) -> str:
        verdict = "\n".join(f"{f'{title}:':9}{text}" for title, text in self.verdict())
        figures: dict[str, Any] = {**self.sizes(), "": self.comparison()}
        parts = [
            tables.table((title, *tables.RATIO_HEADERS), tables.ratio_rows(pairs))
            for title, pairs in figures.items()
        ]
        return "\n\n".join([verdict, *parts, "\n".join(self.notes())])

    def _repr_html_(self) -> str:
        from unitprune.reports import page  # Matplotlib is slow to import.

        return page.section(self)

    def save(self, path: files.PathLike) -> None:
        """Writes one HTML page with charts, which needs no other file."""
        from unitprune.reports import page

        files.write(
            path, page.document(f"{self.model_name}, pruned", page.section(self))
        )
