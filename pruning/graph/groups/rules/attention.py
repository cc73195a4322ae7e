"""Attention: the heads of the stock layers, and products of two activations."""

import math
from typing import Any

import keras

from unitprune.graph.execution.nodes import Ref
from unitprune.graph.groups import counting
from unitprune.graph.groups.flow import Flow, Role
from unitprune.graph.groups.linear import Ids, View
from unitprune.graph.groups.rules import dense
from unitprune.graph.groups.rules.registry import rule
from unitprune.graph.tracing import decomposition


@rule(decomposition.Heads)
def heads(piece: decomposition.Heads, flow: Flow) -> None:
    layer, parts = piece.layer, decomposition.projections(piece.layer)
    args, kwargs = flow.node.arguments
    given = {**dict(zip(("query", "value", "key"), args, strict=False)), **kwargs}
    given.update(key=given.get("key") or given["value"], gate=given["query"])
    queries, shared = _make_heads(layer, flow, parts)
    for name, part in parts.items():
        if name != "attention_output":
            own = shared if name in ("key", "value") else queries
            inputs = flow.consume(-1, flow.index(given[name]))
            flow.weight(part.kernel, (inputs, own, None))
            flow.weight(part.bias, (own, None))
            views = View.of(part.kernel, (len(inputs), -1)), View.of(part.bias, (-1,))
            columns = own.repeat(part.kernel.shape[-1])
            flow.product(
                *views, inputs, columns, given[name].tensor, with_bias=dense.WITH_BIAS
            )
    if layer.get_config().get("output_shape") is None:
        flow.share((id(layer), "width"), flow.consume(-1, flow.index(given["query"])))
    if isinstance(layer, keras.layers.GroupQueryAttention):  # It wants equal widths.
        flow.share((id(layer), "width"), flow.consume(-1, flow.index(given["value"])))
    sizes = [parts[name].kernel.shape[-1] for name in ("key", "value")]
    query, value = (flow.shape_of(given[x])[:-1] for x in ("query", "value"))
    axes = layer.get_config().get("attention_axes") or range(1, len(value))
    flow.cost(
        (*query, *(value[axis] for axis in axes), len(queries), sum(sizes)), queries
    )
    flow.emit(-1, queries.repeat(sizes[1]))
    for scores in flow.node.outputs[1:]:
        flow.emit(len(query) - len(axes), queries, scores)
    shape = flow.shape_of(given.get("attention_mask"))
    if len(shape) > len(query) + len(axes) and shape[len(query) - len(axes)] > 1:
        flow.lock(queries, f"{flow.label} is given a mask for each head")


def _make_heads(layer: Any, flow: Flow, parts: dict[str, Any]) -> tuple[Ids, Ids]:
    """The units of the query heads, and those of the key and value heads."""
    count, shared_count = (parts[name].kernel.shape[1] for name in ("query", "key"))
    if isinstance(layer, keras.layers.MultiHeadAttention):
        queries = flow.make(count, "num_heads")
        return queries, queries
    queries = flow.make(count, "num_query_heads")
    if shared_count == 1:
        return queries, flow.new(1)
    # A key and value head goes with all the query heads that use it.
    shared = queries[:: count // shared_count]
    flow.tie(shared.repeat(count // shared_count), queries)
    flow.width("num_key_value_heads", shared)
    return queries, shared


@rule(decomposition.Projection)
def projection(piece: decomposition.Projection, flow: Flow) -> None:
    layer, last = (
        piece.layer,
        decomposition.projections(piece.layer)["attention_output"],
    )
    inputs, follows_query = (
        flow.consume(),
        layer.get_config().get("output_shape") is None,
    )
    outputs = flow.produce(width=None if follows_query else "output_shape")
    flow.share((id(layer), "width"), outputs)
    flow.facts.named = inputs[:: last.kernel.shape[1]]
    flow.weight(last.kernel, (flow.facts.named, None, outputs))
    flow.cost((*flow.output_shape, len(inputs)), inputs, outputs)
    dense.declare(
        flow, View.of(last.kernel, (len(inputs), -1)), last.bias, inputs, outputs
    )


def _contract(flow: Flow, operands: Any, terms: list[str]) -> None:
    """Follows units along an axis that an einsum keeps, such as that of heads."""
    shapes = list(map(flow.shape_of, operands))
    sizes: dict[str, Any] = {}
    for term, shape in zip(terms, shapes, strict=False):
        sizes.update(
            {x: n for x, n in zip(term, shape, strict=True) if n != 1 or x not in sizes}
        )
    carrying = [
        (term[units.axis], units.ids)
        for x, term in zip(operands, terms, strict=False)
        if isinstance(x, Ref) and (units := flow.incoming(flow.index(x)))
    ]
    for summed in (ids for letter, ids in carrying if letter not in terms[-1]):
        flow.lock(summed, f"{flow.label} sums over them, in a product of activations")
    letter, ids = next((pair for pair in carrying if pair[0] in terms[-1]), ("?", None))
    for x, term, shape in zip(operands, terms, shapes, strict=False):
        if ids is not None and letter in term and shape[term.index(letter)] > 1:
            if isinstance(x, Ref) and term.count(letter) == 1:
                flow.tie(ids, flow.consume(term.index(letter), flow.index(x)))
            else:
                flow.lock(ids, f"{flow.label} multiplies them with a constant")
    if ids is not None:
        flow.emit(terms[-1].index(letter), ids)
    flow.facts.role = Role.OTHER
    if len(operands) == 2:
        flow.cost(list(sizes.values()), ids)
    elif len(operands) > 2:  # The backend chooses the order of the products.
        flow.cost([counting.call_macs(flow.network, flow.node)], ids)


@rule("ops.Einsum")
def einsum(op: Any, flow: Flow) -> None:
    operands = flow.node.arguments[0]
    if "->" in op.subscripts:
        ranks = [*(len(flow.shape_of(x)) for x in operands), len(flow.output_shape)]
        _contract(flow, operands, dense.spelt_out(op.subscripts, ranks))


@rule("ops.Matmul")
def matmul(op: Any, flow: Flow) -> None:
    operands = flow.node.arguments[0]
    ranks = [*(len(flow.shape_of(x)) for x in operands), len(flow.output_shape)]
    if len(ranks) == 3 and min(ranks) > 1:
        _contract(flow, operands, dense.spelt_out("...ij,...jk->...ik", ranks))


@rule("ops.DotProductAttention")
def dot_product_attention(op: Any, flow: Flow) -> None:
    args, kwargs = flow.node.arguments
    query, key = map(flow.shape_of, args[:2])
    extras = [
        x for x in (*args[3:5], kwargs.get("bias"), kwargs.get("mask")) if x is not None
    ]
    shapes = map(flow.shape_of, extras)
    ids = None
    if query[2] == key[2] and all(math.prod(shape[-3:-2]) == 1 for shape in shapes):
        ids, *others = (flow.consume(2, flow.index(x)) for x in args[:3])
        for other in others:
            flow.tie(ids, other)
        flow.emit(2, ids)
    flow.facts.role, flow.obstacle = Role.OTHER, "can lose only whole, equal heads"
    flow.cost((*query, key[1], 2), ids)
