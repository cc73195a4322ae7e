"""What a rule can ask about one call of its layer."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from unitprune.backend.tensors import Tensor
from unitprune.graph.execution.network import Network
from unitprune.graph.execution.nodes import Arguments, Node, Ref
from unitprune.graph.groups import counting
from unitprune.graph.groups.facts import Units, UnitTable

Shape = tuple[Any, ...]


class Call:
    """The half of `Flow` that declares nothing.

    Inputs and outputs are numbered from 0, in the order of the call's tensors.
    Every shape includes the batch axis.
    """

    def __init__(self, network: Network, table: UnitTable, node: Node) -> None:
        self._network = network
        self._table = table
        self._node = node

    @property
    def label(self) -> str:
        """The layer's name and class, for messages."""
        return label(self._network, self._node)

    @property
    def arguments(self) -> Arguments:
        """The call's `(args, kwargs)`, with a placeholder for each tensor."""
        return self._node.arguments

    @property
    def input_count(self) -> int:
        """The number of tensors among the arguments."""
        return len(self._node.inputs)

    @property
    def output_count(self) -> int:
        """The number of tensors that the call returns."""
        return len(self._node.outputs)

    @property
    def is_shared(self) -> bool:
        """Whether the model calls this layer more than once."""
        return self._network.is_shared(self._node)

    @property
    def is_masked(self) -> bool:
        """Whether the first input may carry the mask of a padded sequence."""
        return self._node.inputs[0] in self._network.masked

    def is_tensor(self, argument: Any) -> bool:
        """Whether one of the `arguments` stands for a tensor."""
        return isinstance(argument, Ref)

    def index_of(self, argument: Any) -> int:
        """Which input a tensor among the `arguments` is."""
        return self._node.inputs.index(argument.tensor)

    def shape_of(self, argument: Any) -> Shape:
        """The shape of one of the `arguments`, be it a tensor or a constant."""
        if self.is_tensor(argument):
            return self.input_shape(self.index_of(argument))
        return tuple(np.shape(argument))

    def input_shape(self, index: int = 0) -> Shape:
        """The shape of an input."""
        return self._network.specs[self._node.inputs[index]].shape

    def output_shape(self, index: int = 0) -> Shape:
        """The shape of an output."""
        return self._network.specs[self._node.outputs[index]].shape

    def incoming(self, index: int = 0) -> Units | None:
        """The units on an input, as `.axis` and `.ids`, if it has any."""
        return self._table.units.get(self._node.inputs[index])

    def outgoing(self) -> Units | None:
        """The units declared on the first output so far, if any."""
        return self._table.units.get(self._node.outputs[0])

    def operations_after(self, steps: int) -> Iterator[keras.Operation]:
        """The operations within some steps of the output, up to any with weights."""
        nodes = [self._node]
        for _ in range(steps):
            nodes = [
                reader
                for node in nodes
                for tensor in node.outputs
                for reader in self._network.readers[tensor]
                if not getattr(reader.op, "weights", None)
            ]
            yield from (node.op for node in nodes)

    def run(self, *inputs: np.ndarray) -> list[Tensor]:
        """The call's outputs for these inputs, in inference mode."""
        return self._node(list(map(keras.ops.convert_to_tensor, inputs)))

    def counted_macs(self) -> int | None:
        """The call's MACs in the backend's own graph, or None if it cannot tell."""
        return counting.call_macs(self._network, self._node)


def label(network: Network, node: Node) -> str:
    """A node's name and class, for messages."""
    return f"{network.name(node)!r} ({type(node.layer).__name__})"
