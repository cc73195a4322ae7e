"""Looks at every tensor of a model, for some examples."""

from collections.abc import Callable, Collection

import numpy as np

from unitprune.backend.tensors import Tensor, as_array
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.structure import Structure
from unitprune.inputs.examples import Chunk, Examples


def visit(
    structure: Structure,
    sample: Chunk,
    tensors: Collection[int],
    look: Callable[[int, Tensor], None],
) -> None:
    """Calls `look(tensor, value)` for each of these tensors and each chunk."""
    network = structure.network

    def call(node: Node, xs: list[Tensor]) -> list[Tensor]:
        values = node(xs)
        for tensor, value in zip(node.outputs, values, strict=True):
            if tensor in tensors:
                look(tensor, value)
        return values

    for chunk in Examples(network.model, sample).chunks(network.chunk_size()):
        given = network.feed(chunk.inputs)
        for tensor in given.keys() & set(tensors):
            look(tensor, given[tensor])
        network.run(given, network.outputs, call)


def channel_ranges(
    structure: Structure, sample: Chunk, tensors: Collection[int]
) -> dict[int, np.ndarray]:
    """The lowest and the highest value along each tensor's last axis, [2, channels].

    Each range includes zero, as a quantised one must.
    """
    found: dict[int, np.ndarray] = {}

    def look(tensor: int, value: Tensor) -> None:
        rows = as_array(value).reshape(-1, value.shape[-1])
        low, high = found.get(tensor, (0, 0))
        found[tensor] = np.array(
            [np.minimum(low, rows.min(axis=0)), np.maximum(high, rows.max(axis=0))]
        )

    visit(structure, sample, tensors, look)
    return found
