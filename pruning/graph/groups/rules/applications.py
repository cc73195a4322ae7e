"""The layers that `keras.applications` defines for itself."""

from typing import Any

from unitprune.graph.groups.flow import Flow, Role
from unitprune.graph.groups.rules.registry import rule


@rule("layers.LayerScale")
def layer_scale(layer: Any, flow: Flow) -> None:
    units = flow.through(role=Role.POINTWISE)
    flow.weight(layer.gamma, (units,))
    flow.width("projection_dim", units)


@rule("layers.StochasticDepth")
def stochastic_depth(layer: Any, flow: Flow) -> None:
    flow.carry(Role.ROUTING)
    flow.facts.passes_shift = True
