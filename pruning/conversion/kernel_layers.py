"""The stock layers whose kernels int8 rounds channel by channel."""

from typing import Any

import keras
import numpy as np

from unitprune.backend import keras_internals
from unitprune.backend.tensors import Tensor, as_array
from unitprune.graph.execution import depthwise
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups import fusion
from unitprune.graph.groups.facts import Norm
from unitprune.graph.groups.structure import Structure

_KINDS = (
    *(keras.layers.Dense, keras.layers.Conv1D, keras.layers.Conv2D),
    *(keras.layers.DepthwiseConv1D, keras.layers.DepthwiseConv2D),
)


class KernelLayer:
    """One call of such a layer, with the channels last.

    Attributes:
        node: The call.
        norm: The batch norm that is fused into it, if any.
        is_depthwise: Whether it convolves each channel on its own.
    """

    def __init__(self, structure: Structure, operator: fusion.Operator) -> None:
        self.node, self._layer = operator.node, operator.node.op
        norms = (structure.facts[node].norm for node in operator.nodes)
        self.norm: Norm | None = next(filter(None, norms), None)
        self.is_depthwise = fusion.is_depthwise(self._layer)
        self._width = structure.network.specs[self.node.outputs[0]].shape[-1]

    @classmethod
    def of(
        cls, structure: Structure, operator: fusion.Operator
    ) -> "KernelLayer | None":
        """None unless the operator is such a layer, with weights of its own."""
        layer = operator.node.op
        is_plain = (
            type(layer) in _KINDS
            and isinstance(layer.kernel, keras.Variable)
            and layer.kernel.dtype == "float32"
            and getattr(layer, "data_format", "channels_last") == "channels_last"
            and (getattr(layer, "groups", 1) == 1 or fusion.is_depthwise(layer))
            and not any(map(structure.network.is_shared, operator.nodes))
            and all(
                getattr(x.op, "axis", -1) in (-1, _last(structure, x))
                for x in operator.nodes
            )
        )
        return cls(structure, operator) if is_plain else None

    @property
    def matrix(self) -> np.ndarray:
        """The kernel as [the rest, output channels]."""
        return as_array(self._layer.kernel).reshape(-1, self._width)

    def input_ranges(self) -> np.ndarray:
        """Each input channel's largest weight, as a share of its output's largest."""
        sizes = np.abs(self.matrix)
        shares = sizes / (sizes.max(axis=0) + 1e-30)
        inputs = self._layer.kernel.shape[-2]
        return shares.reshape(-1, inputs, self._width).max(axis=(0, 2))

    def scale_outputs(self, factors: np.ndarray) -> None:
        """Multiplies each channel, after any batch norm and before the activation."""
        if self.norm is not None and self.norm.gamma is not None:
            variables = [self.norm.gamma, self.norm.beta]
        else:
            self._assign(self.matrix * factors)
            variables = [self._layer.bias]
            variables += [self.norm.mean, self.norm.beta] if self.norm else []
        for variable in (each for each in variables if each is not None):
            variable.assign(as_array(variable) * factors)

    def scale_inputs(self, factors: np.ndarray) -> None:
        """Multiplies the weights that read each input channel."""
        if self.is_depthwise:
            self._assign(self.matrix * factors.repeat(self._width // len(factors)))
        else:
            self._assign(as_array(self._layer.kernel) * factors[:, None])

    def shift(self, amounts: np.ndarray) -> None:
        """Adds to each channel before any batch norm, where a variable can take it."""
        if self._layer.bias is not None:
            self._layer.bias.assign(as_array(self._layer.bias) + amounts)
        elif self.norm is not None:
            self.norm.mean.assign(as_array(self.norm.mean) - amounts)

    def product(self, x: Tensor, matrix: np.ndarray) -> Tensor:
        """What another kernel gives, with no bias and no activation."""
        layer = self._layer
        values = [(layer.kernel, matrix.reshape(layer.kernel.shape))]
        if layer.bias is not None:
            values.append((layer.bias, np.zeros(layer.bias.shape, np.float32)))
        faster = depthwise.faster_op(layer)
        changes: dict[str, Any] = {"convolution_op": faster} if faster else {}
        plain = keras_internals.shallow_copy(layer, activation=None, **changes)
        with keras.StatelessScope(values):
            return plain.call(keras.ops.cast(x, "float32"))

    def _assign(self, values: np.ndarray) -> None:
        kernel = self._layer.kernel
        kernel.assign(values.reshape(kernel.shape).astype(np.float32))


def _last(structure: Structure, node: Node) -> int:
    return len(structure.network.specs[node.outputs[0]].shape) - 1
