"""Means, sums and other reductions."""

from typing import Any

from unitprune.graph.groups.flow import Flow
from unitprune.graph.groups.rules.axes import axes_of
from unitprune.graph.groups.rules.registry import ops, rule

_POOLING = ("Mean", "Max", "Min", "Amax", "Amin")


@rule(*ops("Mean Sum Max Min Amax Amin Prod Std Var Median Logsumexp Norm Average"))
def reduce(op: Any, flow: Flow) -> None:
    units, rank = flow.incoming(), len(flow.input_shape())
    axes, name = axes_of(op.axis, rank), type(op).__name__
    flow.role("other", drops_batch=0 in axes)
    _, kwargs = flow.arguments
    is_weighted = flow.input_count > 1 or any(x is not None for x in kwargs.values())
    if units is None or is_weighted:
        flow.obstacle("weights what it averages")
        return
    ids = flow.consume(units.axis)
    if units.axis in axes:
        if name == "Sum":
            flow.sum_over(0)
        else:
            flow.mixes()
        return
    keeps_rank = len(flow.output_shape()) == rank
    dropped = 0 if keeps_rank else sum(axis < units.axis for axis in axes)
    flow.emit(units.axis - dropped, ids)
    if 0 in axes:
        flow.lock(ids, f"{flow.label} reduces over the batch")
    elif name in _POOLING:
        flow.role("routing", passes_shift=True)
