"""What `prune()` and `finetune()` return."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras

from unitprune.graph.surgery.plan import Plan
from unitprune.inputs import sampling
from unitprune.methods.task.outputs import Output
from unitprune.reports.report import Report


class Origin(NamedTuple):
    """What `finetune` must know of the call that made a result."""

    fitted: sampling.Seen
    outputs: Any
    check_scaling: bool


@dataclasses.dataclass(frozen=True)
class Result:
    """A pruned model, its edits, and how it compares with the full one.

    It also holds the `original` model, and what its `outputs` were taken for.
    """

    model: keras.Model
    plan: Plan
    report: Report
    original: keras.Model
    outputs: Sequence[Output]
    origin: Origin

    def __repr__(self) -> str:
        return str(self.report)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()
