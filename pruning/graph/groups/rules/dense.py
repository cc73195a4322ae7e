"""Dense, EinsumDense and Embedding."""

import math
from typing import Any, NamedTuple

import keras
import numpy as np

from unitprune.graph.groups.flow import Flow, Ids, Kernel
from unitprune.graph.groups.rules import activation, lora
from unitprune.graph.groups.rules.axes import einsum_terms, kept_count, replaced
from unitprune.graph.groups.rules.registry import rule

WITH_BIAS = {"use_bias": True}


def declare(
    flow: Flow, kernel: Kernel, bias: Any, inputs: Ids, outputs: Ids, **details: Any
) -> None:
    """`flow.linear` for a stock layer, with its activation and its `use_bias`."""
    flow.linear(kernel, bias, inputs, outputs, **{"with_bias": WITH_BIAS, **details})
    function = details.get("activation", keras.activations.linear)
    activation.ends_with(function, flow, may_mix=True)


@rule(keras.layers.Dense)
def dense(layer: keras.layers.Dense, flow: Flow) -> None:
    inputs, outputs = flow.consume(), flow.produce(width="units")
    kernel = lora.declare_kernel(layer, flow, (inputs, outputs))
    flow.cost((*flow.output_shape(), len(inputs)), inputs, outputs)
    declare(flow, kernel, layer.bias, inputs, outputs, activation=layer.activation)


@rule(keras.layers.Embedding)
def embedding(layer: keras.layers.Embedding, flow: Flow) -> None:
    flow.cost([0])
    lora.declare_kernel(layer, flow, (flow.produce(width="output_dim"),), "embeddings")


class _Letters(NamedTuple):
    """The axes of an EinsumDense, one letter each."""

    source: str
    kernel: str
    result: str
    biased: str

    @property
    def new(self) -> str:
        """The result's axes that the input lacks. The first is taken for heads."""
        return "".join(x for x in self.result if x not in self.source)

    @property
    def summed(self) -> str:
        """The kernel's axes that the result lacks."""
        return "".join(x for x in self.kernel if x not in self.result)

    @property
    def is_matrix(self) -> bool:
        """Whether it is a matrix product over the input's last axes, flattened."""
        in_order = self.kernel == self.summed + self.new
        return bool(self.new and self.summed and in_order) and self.source.endswith(
            self.summed
        )

    @property
    def is_dense(self) -> bool:
        """Whether it is what a Dense layer computes."""
        return (
            self.is_matrix
            and len(self.kernel) == 2
            and self.result == self.source[:-1] + self.new
            and self.biased in ("", self.new)
        )


@rule(keras.layers.EinsumDense)
def einsum_dense(layer: keras.layers.EinsumDense, flow: Flow) -> None:
    shapes = flow.input_shape(), tuple(layer.kernel.shape), flow.output_shape()
    source, kernel_axes, result = einsum_terms(layer.equation, list(map(len, shapes)))
    biased = "".join(x for x in result if x in (layer.bias_axes or ""))
    letters = _Letters(source, kernel_axes, result, biased)
    sizes = dict(zip(source + kernel_axes + result, sum(shapes, ()), strict=True))

    units = {x: flow.consume(source.index(x)) for x in kernel_axes if x in source}
    for letter, ids in units.items():
        if letter in result:
            flow.lock(ids, f"{flow.label} has a kernel for each of them")
    heads = letters.new[:1]
    if heads:
        units[heads] = flow.produce(result.index(heads))
    kernel = lora.declare_kernel(layer, flow, [units.get(x) for x in kernel_axes])
    flow.cost(list(sizes.values()), *map(units.get, letters.summed + heads))
    if heads:
        _declare_output_shape(layer, flow, letters, units[heads])

    if letters.is_dense:
        declare(
            flow,
            kernel,
            layer.bias,
            units[letters.summed],
            units[heads],
            activation=layer.activation,
            with_bias={"bias_axes": heads} if heads.isalpha() else None,
        )
        return
    if letters.is_matrix:
        bias = flow.view(layer.bias, (-1,)) if biased == letters.new else None
        summed = [units[x] for x in letters.summed]
        _declare_matrix(flow, kernel, bias, summed, units[heads])
    activation.ends_with(layer.activation, flow)


def _declare_output_shape(layer: Any, flow: Flow, letters: _Letters, ids: Ids) -> None:
    """Declares the bias, and the `output_shape`, which has no batch or `...` axes."""
    result, heads = letters.result, letters.new[0]
    named = (
        [x for x in result if x.isalpha()] if "..." in layer.equation else result[1:]
    )
    shape = keras.tree.flatten(layer.get_config()["output_shape"])
    axis = named.index(heads) - len(named)
    flow.setting(
        "output_shape", lambda live: replaced(shape, axis, kept_count(live, ids))
    )
    if heads in letters.biased:
        before = result.index(heads) - result.index(letters.biased[0])
        after = len(layer.bias.shape) - 1 - before
        flow.weight(layer.bias, (ids, *[None] * after))


def _declare_matrix(
    flow: Flow, kernel: Kernel, bias: Kernel | None, summed: list[Ids], heads: Ids
) -> None:
    """Declares the kernel as a matrix over the input's last axes, flattened."""
    shape, units = flow.input_shape(), flow.incoming()
    sizes = list(map(len, summed))
    axis = max(0, units.axis - len(shape) + len(sizes)) if units else 0
    rows = np.tile(
        summed[axis].repeat(math.prod(sizes[axis + 1 :])), math.prod(sizes[:axis])
    )
    matrix = flow.view(kernel, (len(rows), -1))

    def product(x: Any, weights: Any) -> Any:
        flat = keras.ops.reshape(x, (*keras.ops.shape(x)[: -len(sizes)], len(rows)))
        return keras.ops.matmul(flat, weights)

    flow.product(
        matrix,
        bias,
        rows,
        heads.repeat(matrix.shape[1] // len(heads)),
        positions=shape[: -len(sizes)],
        counted=False,
        product=product,
    )
