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
    """A pruned model, and how it compares with the full one.

    Attributes:
        model: A plain, uncompiled Keras model.
        plan: Its edits, which `apply_plan` can make again.
        report: What was asked, reached and lost.
        original: The full model.
        outputs: The name and the kind of each output.
        origin: What `finetune` needs to know of the call.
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
