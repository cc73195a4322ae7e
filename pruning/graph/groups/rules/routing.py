"""Layers that pool, pad, drop or move values, each unit apart from the others."""

from typing import Any

from unitprune.graph.execution.nodes import Entry
from unitprune.graph.groups.flow import Flow
from unitprune.graph.groups.rules.registry import layers, ops, rule
from unitprune.graph.tracing.decomposition import channel_axis


@rule(
    *layers("Identity ActivityRegularization AlphaDropout Dropout"),
    *layers("GaussianDropout GaussianNoise SpatialDropout#D"),
)
def dropout(layer: Any, flow: Flow) -> None:
    flow.role("routing", passes_shift=True)
    flow.carry()
    units, noise = flow.incoming(), layer.get_config().get("noise_shape")
    if units is not None and noise is not None:
        from_end = len(flow.input_shape()) - units.axis
        if from_end <= len(noise) and noise[-from_end] not in (None, 1):
            flow.lock(units.ids, f"{flow.label} fixes their width in `noise_shape`")


@rule(
    *layers("MaxPooling#D GlobalMaxPooling#D AdaptiveMaxPooling#D"),
    *layers("AveragePooling#D GlobalAveragePooling#D AdaptiveAveragePooling#D"),
    *ops("MaxPool AveragePool"),
)
def pooling(op: Any, flow: Flow) -> None:
    takes_max = isinstance(op, tuple(layers("MaxPooling#D")))
    flow.role("routing", passes_shift=True, takes_max=takes_max)
    flow.carry(axis=channel_axis(op))


@rule(*layers("ZeroPadding#D Cropping#D UpSampling#D"), *ops("Resize"))
def resizing(op: Any, flow: Flow) -> None:
    # The layers for one dimension have no `data_format`.
    flow.carry("routing", axis=channel_axis(op) if hasattr(op, "data_format") else -1)


@rule(
    *layers("Resizing CenterCrop RandomCrop RandomFlip RandomRotation RandomShear"),
    *layers("RandomTranslation RandomZoom"),
)
def geometry(layer: Any, flow: Flow) -> None:
    if flow.input_count == 1 and len(flow.input_shape()) == 4:
        flow.carry(axis=channel_axis(layer))


@rule(Entry)
def nested_input(entry: Entry, flow: Flow) -> None:
    flow.role("routing", passes_shift=True)
    flow.carry()
    if flow.is_shared:
        # A nested model declares one input shape, however often it is called.
        for axis, size in enumerate(flow.input_shape()[1:], start=1):
            if size is not None:
                flow.share((id(entry), axis, size), flow.consume(axis))
