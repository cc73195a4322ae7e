"""The layers that `keras.applications` defines for itself."""

from typing import Any

from unitprune.graph.groups.flow import Flow
from unitprune.graph.groups.rules.registry import rule


@rule("layers.LayerScale")
def layer_scale(layer: Any, flow: Flow) -> None:
    flow.role("pointwise")
    units = flow.through()
    flow.weight(layer.gamma, (units,))
    flow.width("projection_dim", units)


@rule("layers.StochasticDepth")
def stochastic_depth(layer: Any, flow: Flow) -> None:
    flow.role("routing", passes_shift=True)
    flow.carry()
