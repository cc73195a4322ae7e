"""MultiHeadAttention and GroupQueryAttention, which lose whole heads."""

from typing import Any

import keras

from unitprune.graph.groups.flow import Flow, Ids
from unitprune.graph.groups.rules import dense, lora
from unitprune.graph.groups.rules.registry import rule
from unitprune.graph.tracing import decomposition


@rule(decomposition.Heads)
def heads(piece: decomposition.Heads, flow: Flow) -> None:
    layer = piece.layer
    projections = decomposition.projections(layer)
    args, kwargs = flow.arguments
    given = {**dict(zip(("query", "value", "key"), args, strict=False)), **kwargs}
    given.update(key=given.get("key") or given["value"], gate=given["query"])
    query_heads, value_heads = _make_heads(layer, flow, projections)
    for name, projection in projections.items():
        if name != "attention_output":
            outputs = value_heads if name in ("key", "value") else query_heads
            _declare_projection(projection, flow, flow.index_of(given[name]), outputs)

    # Keras may take the output's width from the query, and the value's too.
    width = id(layer), "width"
    if layer.get_config().get("output_shape") is None:
        flow.share(width, flow.consume(-1, flow.index_of(given["query"])))
    if isinstance(layer, keras.layers.GroupQueryAttention):
        flow.share(width, flow.consume(-1, flow.index_of(given["value"])))

    key_size = projections["key"].kernel.shape[-1]
    value_size = projections["value"].kernel.shape[-1]
    queries = flow.shape_of(given["query"])[:-1]
    values = flow.shape_of(given["value"])[:-1]
    axes = layer.get_config().get("attention_axes") or range(1, len(values))
    scores = *queries, *(values[axis] for axis in axes), len(query_heads)
    flow.cost((*scores, key_size + value_size), query_heads)

    flow.emit(-1, query_heads.repeat(value_size))
    head_axis = len(queries) - len(axes)  # In the scores, and in a mask for those.
    if flow.output_count > 1:
        flow.emit(head_axis, query_heads, index=1)
    mask = flow.shape_of(given.get("attention_mask"))
    if len(mask) == len(scores) and mask[head_axis] > 1:
        flow.lock(query_heads, f"{flow.label} is given a mask for each head")


def _declare_projection(layer: Any, flow: Flow, index: int, heads: Ids) -> None:
    """Declares the product of an input with a kernel of [inputs, heads, size]."""
    inputs = flow.consume(-1, index)
    kernel = lora.declare_kernel(layer, flow, (inputs, heads, None))
    flow.weight(layer.bias, (heads, None))
    flow.product(
        flow.view(kernel, (len(inputs), -1)),
        None if layer.bias is None else flow.view(layer.bias, (-1,)),
        inputs,
        heads.repeat(kernel.shape[-1]),
        index=index,
        with_bias=dense.WITH_BIAS,
    )


def _make_heads(layer: Any, flow: Flow, projections: dict[str, Any]) -> tuple[Ids, Ids]:
    """The units of the query heads, and those of the key and value heads."""
    count = projections["query"].kernel.shape[1]
    if isinstance(layer, keras.layers.MultiHeadAttention):
        query_heads = flow.make(count, "num_heads")
        return query_heads, query_heads
    query_heads = flow.make(count, "num_query_heads")
    value_count = projections["key"].kernel.shape[1]
    if value_count == 1:
        return query_heads, flow.new(1)
    # A key and value head goes with all the query heads that use it.
    value_heads = query_heads[:: count // value_count]
    flow.tie(value_heads.repeat(count // value_count), query_heads)
    flow.width("num_key_value_heads", value_heads)
    return query_heads, value_heads


@rule(decomposition.Projection)
def output_projection(piece: decomposition.Projection, flow: Flow) -> None:
    layer = piece.layer
    projection = decomposition.projections(layer)["attention_output"]
    follows_query = layer.get_config().get("output_shape") is None
    inputs = flow.consume()
    outputs = flow.produce(width=None if follows_query else "output_shape")
    flow.share((id(layer), "width"), outputs)
    heads = inputs[:: projection.kernel.shape[1]]
    flow.name_units(heads)
    kernel = lora.declare_kernel(projection, flow, (heads, None, outputs))
    flow.cost((*flow.output_shape(), len(inputs)), inputs, outputs)
    matrix = flow.view(kernel, (len(inputs), -1))
    dense.declare(flow, matrix, projection.bias, inputs, outputs)
