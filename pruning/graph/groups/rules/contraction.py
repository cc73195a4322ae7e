"""Products of two activations: `Dot`, `einsum`, `matmul` and their attention."""

import math
from collections.abc import Sequence
from typing import Any

import keras

from unitprune.graph.groups.flow import Flow, Ids
from unitprune.graph.groups.rules.axes import einsum_terms
from unitprune.graph.groups.rules.registry import rule


@rule("ops.Einsum")
def einsum(op: Any, flow: Flow) -> None:
    if "->" in op.subscripts:
        _contract(flow, flow.arguments[0], op.subscripts)


@rule("ops.Matmul")
def matmul(op: Any, flow: Flow) -> None:
    operands = flow.arguments[0]
    if len(operands) == 2 and all(len(flow.shape_of(x)) > 1 for x in operands):
        _contract(flow, operands, "...ij,...jk->...ik")


@rule(keras.layers.Dot)
def dot(layer: keras.layers.Dot, flow: Flow) -> None:
    args, kwargs = flow.arguments
    operands = args[0] if args else kwargs["inputs"]
    axes = [layer.axes] * 2 if isinstance(layer.axes, int) else layer.axes
    terms = []
    for x, axis, letters in zip(operands, axes, ("bcdefgh", "bmnopqr"), strict=True):
        term = list(letters[: len(flow.shape_of(x))])
        term[axis] = "z"
        terms.append("".join(term))
    # The product of two vectors keeps an axis of size 1.
    result = (terms[0] + terms[1][1:]).replace("z", "").ljust(2, "y")
    _contract(flow, operands, f"{','.join(terms)}->{result}", layer.normalize)


def _contract(
    flow: Flow, operands: Sequence[Any], equation: str, normalized: bool = False
) -> None:
    """Follows units along an axis that an einsum keeps, or else one that it sums."""
    shapes = list(map(flow.shape_of, operands))
    ranks = [*map(len, shapes), len(flow.output_shape())]
    *terms, result = einsum_terms(equation, ranks)
    # The letter of the axis on which each operand has units, with their ids.
    carried = [
        (term[units.axis], units.ids)
        for x, term in zip(operands, terms, strict=True)
        if flow.is_tensor(x) and (units := flow.incoming(flow.index_of(x)))
    ]
    summed = [(letter, ids) for letter, ids in carried if letter not in result]
    kept = [(letter, ids) for letter, ids in carried if letter in result]
    flow.role("other")
    ids = None
    if _is_dot_product(flow, operands, terms, [letter for letter, _ in summed]):
        ids = flow.sum_over(*map(flow.index_of, operands), normalized=normalized)
    else:
        for _, each in summed:
            flow.lock(each, f"{flow.label} sums over them, in a product of activations")
    if kept:
        letter, ids = kept[0]
        _tie_along(flow, operands, terms, letter, ids)
        flow.emit(result.index(letter), ids)

    sizes: dict[str, Any] = {}
    for term, shape in zip(terms, shapes, strict=True):
        for letter, size in zip(term, shape, strict=True):
            if size != 1 or letter not in sizes:  # A size of 1 is broadcast.
                sizes[letter] = size
    if len(operands) == 2:
        flow.cost(list(sizes.values()), ids)
    elif len(operands) > 2:  # The backend chooses the order of the products.
        flow.cost([flow.counted_macs()], ids)


def _is_dot_product(
    flow: Flow, operands: Sequence[Any], terms: list[str], summed: list[str]
) -> bool:
    """Whether there are two operands, whose units are on one axis that is summed."""
    if len(operands) != 2 or len(summed) != 2 or summed[0] != summed[1]:
        return False
    pairs = zip(operands, terms, strict=True)
    sizes = {flow.shape_of(x)[term.index(summed[0])] for x, term in pairs}
    return len(sizes) == 1 and all(term.count(summed[0]) == 1 for term in terms)


def _tie_along(
    flow: Flow, operands: Sequence[Any], terms: list[str], letter: str, ids: Ids
) -> None:
    """Ties units to every operand that has their axis and is not broadcast there."""
    for x, term in zip(operands, terms, strict=True):
        if letter not in term or flow.shape_of(x)[term.index(letter)] == 1:
            continue
        if flow.is_tensor(x) and term.count(letter) == 1:
            flow.tie(ids, flow.consume(term.index(letter), flow.index_of(x)))
        else:
            flow.lock(ids, f"{flow.label} multiplies them with a constant")


@rule("ops.DotProductAttention")
def dot_product_attention(op: Any, flow: Flow) -> None:
    """Its query, key and value are [batch, steps, heads, size]."""
    args, kwargs = flow.arguments
    query, key = map(flow.shape_of, args[:2])
    biases = *args[3:5], kwargs.get("bias"), kwargs.get("mask")
    has_bias_per_head = any(math.prod(flow.shape_of(x)[-3:-2]) > 1 for x in biases)
    heads = None
    if query[2] == key[2] and not has_bias_per_head:
        heads, *others = (flow.consume(2, flow.index_of(x)) for x in args[:3])
        for other in others:
            flow.tie(heads, other)
        flow.emit(2, heads)
    flow.role("other")
    flow.obstacle("can lose only whole, equal heads")
    flow.cost((*query, key[1], 2), heads)
