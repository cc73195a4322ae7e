"""Measures how far the outputs move if some layers run otherwise."""

from collections.abc import Sequence

import numpy as np

from unitprune.backend.tensors import Tensor, as_array
from unitprune.graph.execution.cursor import Cursor
from unitprune.graph.execution.network import Call
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.structure import Structure
from unitprune.inputs.examples import Chunk
from unitprune.methods.task import weighting
from unitprune.methods.task.outputs import Output


class Probe:
    """A chunk of examples, with the full model's outputs for them."""

    def __init__(
        self, structure: Structure, outputs: Sequence[Output], chunk: Chunk
    ) -> None:
        self._network, self._outputs = structure.network, outputs
        self._tensors = [output.tensor for output in outputs]
        self._cursor = Cursor(self._network, chunk.inputs)
        given = self._network.feed(chunk.inputs)
        self._references = self._network.run(given, self._tensors)
        self._unpadded = list(
            map(self._cursor.unpadded, self._tensors, self._references)
        )
        self._known: dict[int, Tensor] = {}

    def start_before(self, nodes: Sequence[Node]) -> None:
        """Caches what a change of these nodes leaves as it is."""
        network, changing = self._network, self._network.downstream(nodes)
        # The scores behind a discrete output are compared, but are no output.
        behind = (t for t in self._tensors if t not in network.outputs)
        tensors = network.unchanged(nodes)
        tensors += [t for t in behind if network.makers.get(t) not in changing]
        self._known = dict(zip(tensors, self._cursor.get(tensors), strict=True))

    def distances(self, call: Call) -> np.ndarray:
        """Each example's distance from the full model, if `call` runs the nodes."""
        values = self._network.run(self._known, self._tensors, call)
        terms = zip(
            self._outputs, self._references, values, self._unpadded, strict=True
        )
        each = [
            as_array(weighting.example_means(output.distance(old, new), unpadded))
            for output, old, new, unpadded in terms
        ]
        return np.array(each, np.float64).sum(axis=0)
