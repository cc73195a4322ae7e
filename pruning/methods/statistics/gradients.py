"""The gradients of a function of a model's outputs, at any places inside it.

Each place gets a perturbation of zeros, and the gradient is taken there, so that no
backend has to hand out the gradients of intermediate tensors.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras

from unitprune import backend
from unitprune.backend.tensors import Tensor
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.linear import along
from unitprune.graph.groups.structure import Structure


class Gradients(NamedTuple):
    """The gradient g at each place that was asked for.

    Attributes:
        scales: For each tensor a, each example's mean over positions of a·g,
            [examples, units].
        shifts: Likewise of g.
        products: For each product, g at its output before any activation. One deep in
            a layer has no output to look at, so it gets its kernel's gradient.
    """

    scales: list[Tensor]
    shifts: list[Tensor]
    products: list[Tensor]


def gradients(
    structure: Structure,
    inputs: Sequence[Tensor],
    objective: Callable[[list[Tensor]], Tensor],
    outputs: Sequence[int],
    tensors: Sequence[int] = (),
    products: Sequence[Node] = (),
    before_activations: bool = False,
) -> Gradients:
    """One forward and one backward pass.

    Args:
        structure: The model's structure.
        inputs: Some examples.
        objective: From the values of `outputs` to a scalar.
        outputs: The tensors that it reads.
        tensors: Activations at which to take the gradient.
        products: Products at which to take it.
        before_activations: Whether a tensor that a product makes is taken before
            that layer's own activation.
    """
    network = structure.network

    def perturbed(zeros: Gradients) -> Tensor:
        gates = dict(
            zip(tensors, zip(zeros.scales, zeros.shifts, strict=True), strict=True)
        )
        added = dict(zip(products, zeros.products, strict=True))
        kernels = {
            n: structure.linear(n).kernel.value + added[n] for n in products if n.host
        }

        def call(node: Node, xs: list[Tensor]) -> list[Tensor]:
            own, linear = node.outputs[0], structure.facts[node].linear
            if before_activations and linear and own in gates:
                total = linear.add_bias(linear.apply(xs[0]))
                total = _gated(structure, own, total, *gates[own])
                return [structure.finish(node, total, xs[0])]
            if node in added:
                linear = structure.linear(node)
                total = linear.add_bias(linear.apply(xs[0])) + added[node]
                values = [structure.finish(node, total, xs[0])]
            else:
                values = structure.call_with(node, xs, kernels, {})
            return [
                _gated(structure, tensor, x, *gates[tensor]) if tensor in gates else x
                for tensor, x in zip(node.outputs, values, strict=True)
            ]

        return objective(network.run(network.feed(inputs), outputs, call))

    count = keras.ops.shape(inputs[0])[0] if tensors else 0
    shapes = [(count, len(structure.units[tensor].ids)) for tensor in tensors]
    scales, shifts = ([keras.ops.zeros(x, "float32") for x in shapes] for _ in range(2))
    at_products = [_zeros_for(structure, node, inputs) for node in products]
    return backend.gradient(perturbed, Gradients(scales, shifts, at_products))


def _zeros_for(structure: Structure, node: Node, inputs: Sequence[Tensor]) -> Tensor:
    kernel, network = structure.linear(node).kernel, structure.network
    shape = kernel.shape if node.host else network.shape(node.outputs[0], inputs)
    return keras.ops.zeros(shape, kernel.dtype)


def _gated(
    structure: Structure, tensor: int, x: Tensor, scale: Tensor, shift: Tensor
) -> Tensor:
    """`x + (scale · x + shift) / positions`, for each example and unit."""
    network, units = structure.network, structure.units[tensor]
    positions = network.example_bytes(tensor) / 4 / len(units.ids)

    def spread(values: Tensor, offset: float) -> Tensor:
        rows = keras.ops.repeat(values, network.rows(tensor), axis=0)
        shaped = along(offset + rows / positions, units.axis, len(x.shape))
        return keras.ops.cast(shaped, x.dtype)

    return network.remask(tensor, x * spread(scale, 1) + spread(shift, 0), x)
