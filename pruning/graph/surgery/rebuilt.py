"""A rebuilt model, and which of its parts stands for which of the original's."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import keras

from unitprune.graph.execution.network import Network
from unitprune.graph.execution.nodes import Entry, Node
from unitprune.graph.groups import discovery
from unitprune.graph.groups.structure import Structure
from unitprune.graph.surgery.edits import Edits
from unitprune.graph.tracing import tracer


@dataclasses.dataclass(frozen=True, eq=False)
class Rebuilt:
    """What the builder made.

    Attributes:
        original: The structure that it started from.
        edits: What it changed.
        model: The new, uncompiled model.
        operations: The new layer or operation for each old one, by that one's `id`.
        variables: Likewise for variables.
    """

    original: Structure
    edits: Edits
    model: keras.Model
    operations: Mapping[int, Any]
    variables: Mapping[int, keras.Variable]

    @functools.cached_property
    def structure(self) -> Structure:
        """The new model's structure."""
        network = tracer.trace_like(self.model, self.original.network)
        return discovery.find_groups(network)

    @functools.cached_property
    def nodes(self) -> dict[Node, Node]:
        """The new call for each old one, and likewise for products inside calls."""
        old, new = self.original.network, self.structure.network
        calls = collections.defaultdict[Any, list[Node]](list)
        for node in new.nodes:
            calls[id(node.layer), type(node.op)].append(node)
        tensors, found = dict(zip(old.inputs, new.inputs, strict=True)), {}
        for node in old.nodes:
            copy = self.operations.get(id(node.layer))
            if not (unpaired := calls.get((id(copy), type(node.op)))):
                continue
            # The calls of a shared layer are told apart by what they read.
            read = [tensors.get(_source(old, tensor)) for tensor in node.inputs]
            alike = (x for x in unpaired if [_source(new, t) for t in x.inputs] == read)
            found[node] = call = next(alike, unpaired[0])
            unpaired.remove(call)
            tensors.update(zip(node.outputs, call.outputs, strict=True))
            inner = self.original.inner[node], self.structure.inner[call]
            found.update(zip(*inner, strict=False))
        return found


def _source(network: Network, tensor: int) -> int:
    """A tensor as it was before it was handed into any nested models."""
    while (maker := network.makers.get(tensor)) and isinstance(maker.op, Entry):
        tensor = maker.inputs[0]
    return tensor
