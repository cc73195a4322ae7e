"""Batch normalisation."""

import keras

from unitprune.graph.flow import Flow, Norm, Offset, Role
from unitprune.graph.rules.registry import rule


@rule(keras.layers.BatchNormalization)
def batch_norm(layer: keras.layers.BatchNormalization, flow: Flow) -> None:
    if getattr(layer, "renorm", False):
        flow.obstacle = "uses batch renormalisation"
        return
    flow.carry(Role.POINTWISE, layer.axis)
    units = (flow.consume(layer.axis),)
    flow.weight(layer.gamma, units)
    flow.weight(layer.beta, units)
    flow.weight(layer.moving_mean, units, masked=False)
    flow.weight(layer.moving_variance, units, masked=False)
    flow.facts.norm = Norm(
        layer.moving_mean, layer.moving_variance, layer.gamma, layer.beta, layer.epsilon
    )
    flow.facts.offset = Offset(layer.moving_mean, layer.axis, -1)
