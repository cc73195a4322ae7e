"""Means, sums and other reductions."""

from typing import Any

from unitprune.graph.groups.flow import Flow, Role, axes_of
from unitprune.graph.groups.rules.registry import ops, rule

_POOLING = ("Mean", "Max", "Min", "Amax", "Amin")


@rule(*ops("Mean Sum Max Min Amax Amin Prod Std Var Median Logsumexp Norm Average"))
def reduce(op: Any, flow: Flow) -> None:
    units, rank = flow.incoming(), len(flow.input_shape())
    axes = axes_of(op.axis, rank)
    flow.facts.role = Role.OTHER
    if (
        units is None
        or len(flow.node.inputs) > 1
        or any(x is not None for x in flow.node.arguments[1].values())
    ):
        flow.obstacle = "weights what it averages"
        return
    ids = flow.consume(units.axis)
    if units.axis in axes:
        flow.facts.mixes = True
        return
    dropped = (
        0 if len(flow.output_shape) == rank else sum(axis < units.axis for axis in axes)
    )
    flow.emit(units.axis - dropped, ids)
    if 0 in axes:
        flow.lock(ids, f"{flow.label} reduces over the batch")
    elif type(op).__name__ in _POOLING:
        flow.facts.role, flow.facts.passes_shift = Role.ROUTING, True
