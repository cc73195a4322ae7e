"""Dense, EinsumDense and Embedding."""

import math
import re
from typing import Any

import keras
import numpy as np

from unitprune.graph.groups.flow import Flow, Offset, Role
from unitprune.graph.groups.linear import Ids, Linear, View
from unitprune.graph.groups.rules import activation
from unitprune.graph.groups.rules.registry import rule

WITH_BIAS = {"use_bias": True}


def is_plain(layer: Any, flow: Flow) -> bool:
    """Whether a layer has no LoRA. If it has, that becomes the obstacle."""
    if lora := getattr(layer, "lora_enabled", False):
        flow.obstacle = "has LoRA enabled"
    return not lora


def declare(
    flow: Flow, kernel: Any, bias: Any, inputs: Ids, outputs: Ids, **details: Any
) -> None:
    """States that a node's output is one product, with a bias and an activation."""
    places, axis = list(flow.output_shape), details.get("axis", -1)
    del places[axis]
    details = {"with_bias": WITH_BIAS, **details}
    linear = Linear(
        View.of(kernel), View.of(bias), inputs, outputs, tuple(places), **details
    )
    flow.facts.role, flow.facts.linear = Role.LINEAR, linear
    flow.weight(bias, (outputs,))
    if bias is not None:
        flow.facts.offset = Offset(bias, axis, 1)
    activation.ends_with(details.get("activation", keras.activations.linear), flow)


@rule(keras.layers.Dense)
def dense(layer: keras.layers.Dense, flow: Flow) -> None:
    if is_plain(layer, flow):
        inputs, outputs = flow.consume(), flow.produce(width="units")
        flow.weight(layer.kernel, (inputs, outputs))
        flow.cost((*flow.output_shape, len(inputs)), inputs, outputs)
        declare(
            flow, layer.kernel, layer.bias, inputs, outputs, activation=layer.activation
        )


@rule(keras.layers.Embedding)
def embedding(layer: keras.layers.Embedding, flow: Flow) -> None:
    if is_plain(layer, flow):
        flow.facts.macs = []
        flow.weight(layer.embeddings, (flow.produce(width="output_dim"),))


def spelt_out(equation: str, ranks: list[int]) -> list[str]:
    """An einsum's operands and result, with digits in place of any `...`."""
    terms = re.split(",|->", equation.replace(" ", ""))
    spans = [rank - len(term) + 3 for term, rank in zip(terms, ranks, strict=True)]
    return [
        term.replace("...", "9876543210"[10 - span :] if span > 0 else "")
        for term, span in zip(terms, spans, strict=True)
    ]


@rule(keras.layers.EinsumDense)
def einsum_dense(layer: keras.layers.EinsumDense, flow: Flow) -> None:
    if not is_plain(layer, flow):
        return
    shapes = flow.input_shape(), tuple(layer.kernel.shape), flow.output_shape
    source, kernel, result = terms = spelt_out(layer.equation, list(map(len, shapes)))
    sizes = {
        x: size
        for pair in zip(terms, shapes, strict=True)
        for x, size in zip(*pair, strict=True)
    }
    units: dict[str, Ids] = {
        x: flow.consume(source.index(x)) for x in kernel if x in source
    }
    # Of several new axes, the first is taken for heads.
    new = [x for x in result if x not in source]
    summed = "".join(x for x in kernel if x not in result)
    if new:
        units[new[0]] = flow.produce(result.index(new[0]))
    for x in [x for x in kernel if x in source and x in result]:
        flow.lock(units[x], f"{flow.label} has a kernel for each of them")
    flow.weight(layer.kernel, [units.get(x) for x in kernel])
    flow.cost(list(sizes.values()), *map(units.get, [*summed, *new[:1]]))
    biased = [x for x in result if x in (layer.bias_axes or "")]
    if new:
        _resize(layer, flow, result, new[0], units[new[0]], biased)
    readable = (
        new and kernel == summed + "".join(new) and source.endswith(summed) and summed
    )
    if (
        readable
        and len(summed) == len(new) == 1
        and result == source[:-1] + new[0]
        and biased in ([], new)
    ):
        with_bias = {"bias_axes": new[0]} if new[0].isalpha() else None
        product = layer.kernel, layer.bias, units[summed], units[new[0]]
        return declare(flow, *product, activation=layer.activation, with_bias=with_bias)
    if readable:
        _inner_product(
            layer, flow, [units[x] for x in summed], units[new[0]], biased == new
        )
    activation.ends_with(layer.activation, flow)


def _resize(
    layer: Any, flow: Flow, result: str, letter: str, ids: Ids, biased: list[str]
) -> None:
    """Declares the bias, and the `output_shape`, which has no batch or `...` axes."""
    named = (
        [x for x in result if x.isalpha()] if "..." in layer.equation else result[1:]
    )
    shape = keras.tree.flatten(layer.get_config()["output_shape"])
    place = named.index(letter) - len(named)

    def resized(live: Any) -> tuple[Any, ...]:
        changed = list(shape)
        changed[place] = int(live(ids).sum())
        return tuple(changed)

    flow.setting("output_shape", resized)
    if letter in biased:
        after = (
            len(layer.bias.shape) - 1 - (result.index(letter) - result.index(biased[0]))
        )
        flow.weight(layer.bias, (ids, *[None] * after))


def _inner_product(
    layer: Any, flow: Flow, summed: list[Ids], heads: Ids, biased: bool
) -> None:
    """Declares the kernel as a matrix over the input's last axes, flattened."""
    shape, macs, units = flow.input_shape(), flow.facts.macs, flow.incoming()
    sizes = list(map(len, summed))
    axis = max(0, units.axis - len(shape) + len(sizes)) if units else 0
    rows = np.tile(
        summed[axis].repeat(math.prod(sizes[axis + 1 :])), math.prod(sizes[:axis])
    )
    kernel = View.of(layer.kernel, (len(rows), -1))

    def product(x: Any, matrix: Any) -> Any:
        flat = keras.ops.reshape(x, (*keras.ops.shape(x)[: -len(sizes)], len(rows)))
        return keras.ops.matmul(flat, matrix)

    bias = View.of(layer.bias, (-1,)) if biased else None
    columns = heads.repeat(kernel.shape[1] // len(heads))
    flow.product(
        kernel, bias, rows, columns, places=shape[: -len(sizes)], product=product
    )
    flow.facts.macs = macs
