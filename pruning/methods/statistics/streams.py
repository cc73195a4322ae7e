"""A group's activations themselves, a chunk of examples at a time."""

from collections.abc import Iterator

import numpy as np

from unitprune.backend.tensors import as_array
from unitprune.graph.execution.cursor import Cursor
from unitprune.graph.groups.structure import Group, Structure
from unitprune.inputs.examples import Examples

# Chunks that fit in this keep their place, so the next group need not start over.
_CACHE_BYTES = 512 * 2**20
_TENSORS_HELD = 3  # About: an input, a shortcut and the branch beside it.


class ActivationStream:
    """Runs each layer about once, if groups are asked for in the network's order."""

    def __init__(self, structure: Structure, examples: Examples) -> None:
        self._structure, self._examples = structure, examples
        self._cursors: dict[int, Cursor] = {}

    def of(self, group: Group) -> Iterator[np.ndarray]:
        """Arrays [examples, *positions, units], for each chunk and each tap."""
        network, taps = self._structure.network, self._structure.taps(group)
        for cursor in self._chunks():
            for tap in sorted(
                taps, key=lambda t: network.nodes.index(network.makers[t])
            ):
                (value,) = cursor.get([tap])
                x, valid = self._by_unit(group, tap, value), cursor.unpadded(tap, value)
                if valid is None:
                    yield x
                else:  # Sequences of different lengths cannot share an array.
                    pairs = zip(x, valid.astype(bool), strict=True)
                    yield from (row[steps][None] for row, steps in pairs if steps.any())

    def _chunks(self) -> Iterator[Cursor]:
        network = self._structure.network
        size = network.chunk_size()
        largest = max(map(network.example_bytes, network.makers))
        most = _CACHE_BYTES // (_TENSORS_HELD * size * largest)
        for index, chunk in enumerate(self._examples.chunks(size)):
            cursor = self._cursors.get(index) or Cursor(network, chunk.inputs)
            if index < most:
                self._cursors[index] = cursor
            yield cursor

    def _by_unit(self, group: Group, tap: int, value: object) -> np.ndarray:
        """Where a unit has several channels, they become a last axis of positions."""
        units = self._structure.units[tap]
        places = group.places(units.ids).reshape(group.width, -1).T
        x = np.moveaxis(as_array(value), units.axis, -1)
        return np.take(x, places[0] if len(places) == 1 else places, axis=-1)
