"""Runs a model as if some layers had other weights, and leaves it as it is."""

from collections.abc import Mapping, Sequence

import keras

from unitprune.backend.tensors import Tensor
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.structure import Structure


def run_altered(
    structure: Structure,
    known: Mapping[int, Tensor],
    kernels: Mapping[Node, Tensor],
    shifts: Mapping[Node, Tensor],
) -> Sequence[Tensor]:
    """The model's outputs from `known` tensors, with other kernels and shifted biases.

    Each batch norm is folded into the layer before it, which saves two passes over
    that layer's output, and lets a runtime fuse the bias and the ReLU with it.
    """
    folded: set[Node] = set()

    def call(node: Node, xs: list[Tensor]) -> list[Tensor]:
        if node in folded:
            return xs
        if (norm := _foldable_norm(structure, node)) is None:
            return structure.call_with(node, xs, kernels, shifts)
        folded.add(norm)
        return [
            _folded(structure, node, norm, xs[0], kernels.get(node), shifts.get(node))
        ]

    return structure.network.run(known, structure.network.outputs, call)


def _foldable_norm(structure: Structure, node: Node) -> Node | None:
    facts, network, tensor = structure.facts[node], structure.network, node.outputs[0]
    if not facts.linear or facts.activation != "linear" or tensor in network.masked:
        return None
    spec, linear = network.specs[tensor], facts.linear
    is_plain = spec.dtype == linear.kernel.dtype and (
        linear.axis % len(spec.shape) == len(spec.shape) - 1
        and linear.kernel.shape[-1] == spec.shape[-1]
    )
    return structure.norm_after(node) if is_plain else None


def _folded(
    structure: Structure,
    node: Node,
    norm_node: Node,
    x: Tensor,
    kernel: Tensor | None,
    shift: Tensor | None,
) -> Tensor:
    """A layer's output after its batch norm, from one product and one sum."""
    linear, norm = structure.linear(node), structure.facts[norm_node].norm
    if norm is None:
        raise TypeError(f"{norm_node.path} is no batch norm.")
    scale = keras.ops.rsqrt(norm.variance + norm.epsilon)
    if norm.gamma is not None:
        scale = scale * norm.gamma
    bias = linear.add_bias(-norm.mean, shift) * scale
    if norm.beta is not None:
        bias = bias + norm.beta
    kernel = linear.kernel.value if kernel is None else kernel
    return linear.apply(x, kernel * scale) + bias
