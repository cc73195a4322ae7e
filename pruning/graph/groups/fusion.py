"""A network as a converter leaves it: with some layers fused into one operator."""

import dataclasses
from typing import Any

import keras

from unitprune.graph.execution.nodes import Entry, Node
from unitprune.graph.groups.facts import Role
from unitprune.graph.groups.structure import Structure

# What does nothing at inference.
_VANISHING = (
    *(Entry, keras.layers.Identity, keras.layers.ActivityRegularization),
    *(keras.layers.Dropout, keras.layers.AlphaDropout, keras.layers.GaussianDropout),
    *(keras.layers.GaussianNoise, keras.layers.RandomFlip, keras.layers.RandomRotation),
    *(keras.layers.RandomZoom, keras.layers.RandomTranslation),
)
_FUSED_ACTIVATIONS = ("relu", "relu6")
_DEPTHWISE = keras.layers.DepthwiseConv1D, keras.layers.DepthwiseConv2D


@dataclasses.dataclass(frozen=True, eq=False)
class Operator:
    """A layer with the batch norm and the ReLU that become part of it.

    Attributes:
        nodes: The layer, and then those.
        inputs: The tensors that it reads: inputs, or other operators' outputs.
    """

    nodes: list[Node]
    inputs: tuple[int, ...]

    @property
    def node(self) -> Node:
        """The layer."""
        return self.nodes[0]

    @property
    def outputs(self) -> tuple[int, ...]:
        """The tensors that it writes."""
        return self.nodes[-1].outputs


def is_depthwise(layer: Any) -> bool:
    """Whether a layer convolves each channel on its own."""
    is_grouped = getattr(layer, "groups", 1) > 1 and hasattr(layer, "kernel")
    return isinstance(layer, _DEPTHWISE) or (is_grouped and layer.kernel.shape[-2] == 1)


def has_kernel(structure: Structure, node: Node) -> bool:
    """Whether a node is a product or a depthwise convolution."""
    is_piece_of_separable = type(node.op).__name__ == "Depthwise"
    return (
        bool(structure.facts[node].linear)
        or is_piece_of_separable
        or is_depthwise(node.op)
    )


def operators(structure: Structure) -> tuple[list[Operator], list[int]]:
    """The operators in order, and the tensors that are the model's outputs."""
    network, found = structure.network, list[Operator]()
    same: dict[int, int] = {}  # For the output of what vanishes, the real tensor.
    writers: dict[int, Operator] = {}
    for node in network.nodes:
        inputs = tuple(same.get(tensor, tensor) for tensor in node.inputs)
        facts = structure.facts[node]
        is_linear = isinstance(node.op, keras.layers.Activation) and facts.passes_shift
        before = writers.get(inputs[0]) if len(inputs) == 1 else None
        is_only_reader = before and network.only_reader(before.nodes[-1]) is node
        if isinstance(node.op, _VANISHING) or is_linear:
            same[node.outputs[0]] = inputs[0]
        elif before and is_only_reader and _fuses(structure, before, node):
            before.nodes.append(node)
            writers[node.outputs[0]] = before
        else:
            found.append(Operator([node], inputs))
            writers.update(dict.fromkeys(node.outputs, found[-1]))
    return found, [same.get(tensor, tensor) for tensor in network.outputs]


def _fuses(structure: Structure, operator: Operator, node: Node) -> bool:
    first, facts = structure.facts[operator.node], structure.facts[node]
    if any(
        structure.facts[x].activation not in (None, "linear") for x in operator.nodes
    ):
        return False
    weighted = has_kernel(structure, operator.node)
    if facts.norm:
        return weighted
    is_arithmetic = first.role is Role.POINTWISE and first.activation is None
    is_relu = facts.role is Role.POINTWISE and facts.activation in _FUSED_ACTIVATIONS
    return is_relu and (weighted or is_arithmetic)
