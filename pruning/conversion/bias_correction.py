"""Takes out of each bias the mean error that rounding its kernel to int8 will add.

Nagel et al. 2019, "Data-Free Quantization Through Weight Equalization and Bias
Correction", with measured means.
"""

import collections

import numpy as np

from unitprune.backend.tensors import Tensor, as_array
from unitprune.conversion import ranges
from unitprune.conversion.kernel_layers import KernelLayer
from unitprune.graph.groups import fusion
from unitprune.graph.groups.structure import Structure
from unitprune.inputs.examples import Chunk

_LARGEST_WEIGHT = 127


def rounded(matrix: np.ndarray) -> np.ndarray:
    """A kernel [the rest, channels] as int8 holds it: symmetric, a scale a channel."""
    steps = np.abs(matrix).max(axis=0) / _LARGEST_WEIGHT + 1e-30
    return np.round(matrix / steps) * steps


def correct(structure: Structure, sample: Chunk) -> None:
    """Changes a model's biases, or the means of the batch norms in their place."""
    operators, _ = fusion.operators(structure)
    layers = [x for each in operators if (x := KernelLayer.of(structure, each))]
    sums: dict[int, np.ndarray] = collections.defaultdict(lambda: np.zeros((), "f"))

    def look(tensor: int, value: Tensor) -> None:
        sums[tensor] = sums[tensor] + as_array(value).sum(axis=0, keepdims=True)

    ranges.visit(structure, sample, {layer.node.inputs[0] for layer in layers}, look)
    for layer in layers:
        (tensor,) = layer.node.inputs
        if tensor not in structure.network.masked:  # Padding would count.
            # The product is linear, so the mean input gives the mean error.
            error = rounded(layer.matrix) - layer.matrix
            errors = as_array(layer.product(sums[tensor] / sample.size, error))
            layer.shift(-errors.reshape(-1, errors.shape[-1]).mean(axis=0))
