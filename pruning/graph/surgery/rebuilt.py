"""A rebuilt model, and which of its parts stands for which of the original's."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import keras

from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups import blocks, discovery
from unitprune.graph.groups.structure import Structure
from unitprune.graph.surgery.edits import Edits
from unitprune.graph.surgery.splits import Factors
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
        factors: The weights that each split product was given.

    The second layer of a split stands for the old one, and the first for none.
    """

    original: Structure
    edits: Edits
    model: keras.Model
    operations: Mapping[int, Any]
    variables: Mapping[int, keras.Variable]
    factors: Mapping[Node, Factors]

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
        bypassed = blocks.bypasses(self.edits.dropped)
        for node in old.nodes:
            shortcut = blocks.source(old, bypassed[node]) if node in bypassed else None
            if shortcut in tensors:
                tensors[node.outputs[0]] = tensors[shortcut]
            copy = self.operations.get(id(node.layer))
            if not (unpaired := calls.get((id(copy), type(node.op)))):
                continue
            # The calls of a shared layer are told apart by what they read.
            read = [tensors.get(blocks.source(old, tensor)) for tensor in node.inputs]
            alike = (
                x for x in unpaired if [blocks.source(new, t) for t in x.inputs] == read
            )
            found[node] = call = next(alike, unpaired[0])
            unpaired.remove(call)
            tensors.update(zip(node.outputs, call.outputs, strict=True))
            inner = self.original.inner[node], self.structure.inner[call]
            found.update(zip(*inner, strict=False))
        return found
