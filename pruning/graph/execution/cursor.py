"""Runs a chunk of examples through a network a few layers at a time."""

from collections.abc import Sequence

import numpy as np

from unitprune.backend.tensors import Tensor, to_numpy
from unitprune.graph.execution.network import Network
from unitprune.graph.execution.nodes import Node


class Cursor:
    """Holds just those tensors that the layers still to come will read.

    Asking for tensors in the network's order runs each layer once. Asking for one
    that has been let go computes it again.
    """

    def __init__(self, network: Network, inputs: Sequence[np.ndarray]) -> None:
        self._network, self._inputs = network, inputs
        self._values: dict[int, Tensor] = {}
        self._done: set[Node] = set()

    def unpadded(self, tensor: int, x: Tensor) -> np.ndarray | None:
        """True for the time steps of a tensor's value that are no padding, or None."""
        found = self._network.unpadded(tensor, x, self._inputs)
        return None if found is None else to_numpy(found)

    def get(self, wanted: Sequence[int]) -> list[Tensor]:
        """Computes these tensors, with the weights of the moment."""
        network, given = self._network, dict(self._values)
        nodes = network.needed(given, wanted)
        read = {*wanted, *(tensor for node in nodes for tensor in node.inputs)}
        if any(tensor in read and tensor not in given for tensor in network.inputs):
            given.update(network.feed(self._inputs))
        self._done.update(nodes)
        known = {*given, *(tensor for node in nodes for tensor in node.outputs)}
        held = [t for t in known if not self._done.issuperset(network.readers[t])]
        results = network.run(given, [*wanted, *held])
        self._values = dict(zip(held, results[len(wanted) :], strict=True))
        return results[: len(wanted)]
