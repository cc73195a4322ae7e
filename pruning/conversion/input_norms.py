"""The `Normalization` layers at a model's inputs, which int8 must come after.

All values of a tensor share 8 bits, so before that layer a large feature would drown
the others.
"""

import dataclasses
from typing import NamedTuple

import keras
import numpy as np

from unitprune.backend.tensors import as_array
from unitprune.graph.execution.network import Network
from unitprune.graph.execution.nodes import Entry, Node
from unitprune.graph.groups.structure import Structure


class Normalization(NamedTuple):
    """`(x - mean) / std`. Both broadcast against a batch of one input."""

    mean: np.ndarray
    std: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return ((x - self.mean) / self.std).astype(np.float32)


@dataclasses.dataclass
class Found:
    """Such layers, and what they do to each input, by its flat index."""

    layers: list[keras.Layer] = dataclasses.field(default_factory=list)
    by_input: dict[int, Normalization] = dataclasses.field(default_factory=dict)


def find(structure: Structure) -> Found:
    """Those that alone read an input, or some inputs that are joined for them."""
    network, found = structure.network, Found()
    for node in network.nodes:
        layer = node.op
        if type(layer) is not keras.layers.Normalization or network.is_shared(node):
            continue
        inputs = _inputs_behind(network, node.inputs[0])
        if layer.invert or not inputs:
            continue
        mean, variance = as_array(layer.mean), as_array(layer.variance)
        std = np.maximum(np.sqrt(variance), keras.backend.epsilon())
        widths = [network.specs[tensor].shape[-1] for tensor in inputs]
        means, stds = (_split(values, widths) for values in (mean, std))
        for tensor, *constants in zip(inputs, means, stds, strict=True):
            found.by_input[network.inputs.index(tensor)] = Normalization(*constants)
        found.layers.append(layer)
    return found


def _split(values: np.ndarray, widths: list[int]) -> list[np.ndarray]:
    if len(widths) == 1 or values.shape[-1:] != (sum(widths),):
        return [values] * len(widths)
    return np.split(values, np.cumsum(widths)[:-1], axis=-1)


def _inputs_behind(network: Network, tensor: int) -> list[int]:
    """The float inputs that a tensor is, side by side. Empty if it is anything else."""
    if len(network.readers[tensor]) > 1 or tensor in network.outputs:
        return []
    if (maker := network.makers.get(tensor)) is None:
        return [tensor] if network.specs[tensor].dtype == "float32" else []
    if not (isinstance(maker.op, Entry) or _joins_features(network, maker)):
        return []
    parts = [_inputs_behind(network, each) for each in maker.inputs]
    return [each for part in parts for each in part] if all(parts) else []


def _joins_features(network: Network, node: Node) -> bool:
    last = len(network.specs[node.outputs[0]].shape) - 1
    return type(node.op).__name__ == "Concatenate" and node.op.axis in (-1, last)
