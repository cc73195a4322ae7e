"""Layers that pool, pad, drop or move values, each unit apart from the others."""

from typing import Any

import keras
import numpy as np

from unitprune.graph.flow import Flow, Role, channel_axis
from unitprune.graph.network import Entry
from unitprune.graph.rules.registry import rule


def _classes(*families: str) -> list[type]:
    return [getattr(keras.layers, f"{f}{rank}D") for f in families for rank in "123"]


@rule(
    keras.layers.Identity,
    keras.layers.AlphaDropout,
    keras.layers.Dropout,
    keras.layers.GaussianDropout,
    keras.layers.GaussianNoise,
    *_classes("SpatialDropout"),
)
def dropout(layer: Any, flow: Flow) -> None:
    flow.carry(Role.ROUTING)
    flow.facts.passes_shift = True
    units, noise = flow.incoming(), layer.get_config().get("noise_shape")
    if units is not None and noise is not None:
        from_end = len(flow.input_shape()) - units.axis
        if from_end <= len(noise) and noise[-from_end] not in (None, 1):
            flow.lock(units.ids, f"{flow.label} fixes their width in `noise_shape`")


@rule(
    *_classes("MaxPooling", "AveragePooling"),
    *_classes("GlobalMaxPooling", "GlobalAveragePooling"),
)
def pooling(layer: Any, flow: Flow) -> None:
    flow.carry(Role.ROUTING, channel_axis(layer))
    flow.facts.passes_shift = True
    flow.facts.takes_max = isinstance(layer, tuple(_classes("MaxPooling")))


@rule(*_classes("ZeroPadding"))
def padding(layer: Any, flow: Flow) -> None:
    flow.carry(Role.ROUTING, channel_axis(layer))


@rule(keras.layers.Flatten)
def flatten(layer: keras.layers.Flatten, flow: Flow) -> None:
    units, shape = flow.incoming(), flow.input_shape()[1:]
    if None in shape:
        flow.obstacle = "flattens a tensor of unknown size"
        return
    flow.facts.role = Role.ROUTING
    flow.facts.passes_shift = True
    if units is None:
        return
    others = [axis for axis in range(len(shape)) if axis != units.axis - 1]
    grid = np.broadcast_to(np.expand_dims(flow.consume(units.axis), others), shape)
    if layer.data_format == "channels_first":
        # This layer moves the channels to the end before it flattens.
        grid = np.moveaxis(grid, 0, -1)
    flow.emit(1, grid.ravel())


@rule(Entry)
def nested_input(entry: Entry, flow: Flow) -> None:
    flow.carry(Role.ROUTING)
    flow.facts.passes_shift = True
    if flow.is_shared:
        # A nested model declares one input shape, however often it is called.
        for axis, size in enumerate(flow.input_shape()[1:], start=1):
            if size is not None:
                flow.share((id(entry), axis, size), flow.consume(axis))
