"""A bounded, seeded sample of data of any length, from one pass over it."""

import logging
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from unitprune import progress
from unitprune.graph.examples import Chunk, Examples

# Data of unknown length may be endless, so reading stops at the first of these,
# though not before ten times the sample has been seen.
_MOST_BYTES_READ = 8 * 2**30
_MOST_EXAMPLES_READ = 200_000


def draw(
    model: keras.Model, data: Any, size_for: Callable[[Chunk], int], seed: int
) -> Chunk:
    """A uniform sample in random order, however the data is sorted or batched.

    Args:
        model: The model that the data must fit.
        data: As for `Examples`.
        size_for: From the first example to the size of the sample.
        seed: For the choice.
    """
    examples, rng = Examples(model, data, once=True), np.random.default_rng(seed)
    reservoir, seen = None, 0
    with progress.if_slow("reading", None, "example") as bar:
        for batch in examples.batches():
            if reservoir is None:
                first = examples.cast(batch.part(0, 1))
                reservoir = _Reservoir(first, size_for(first))
                most = (
                    np.inf if _is_finite(data) else _most_to_read(first, reservoir.size)
                )
            reservoir.offer(batch, rng.random(batch.size))
            seen += batch.size
            bar.advance(batch.size)
            if seen >= most:
                logging.getLogger(__name__).warning(
                    "The data has no known end, so the sample is from its first %d "
                    "examples. If it is longer and sorted, shuffle it.",
                    seen,
                )
                break
    if reservoir is None:
        raise ValueError("The data is empty. Pass at least one example.")
    return reservoir.chunk()


def _is_finite(data: Any) -> bool:
    try:
        return len(data) >= 0
    except (NotImplementedError, TypeError):
        return False


def _most_to_read(first: Chunk, size: int) -> int:
    fitting = _MOST_BYTES_READ // sum(x.nbytes for x in first.inputs)
    return max(10 * size, min(fitting, _MOST_EXAMPLES_READ))


class _Reservoir:
    """Keeps the examples with the lowest random keys so far."""

    def __init__(self, first: Chunk, size: int) -> None:
        self.size, self._layout = size, first
        self._keys = np.full(size, np.inf)
        self._arrays = [np.empty((size, *x.shape[1:]), x.dtype) for x in _arrays(first)]

    def offer(self, batch: Chunk, keys: np.ndarray) -> None:
        if keys.min() >= self._keys.max():
            return
        best = np.argpartition(np.concatenate([self._keys, keys]), self.size - 1)
        rows = np.sort(best[: self.size][best[: self.size] >= self.size]) - self.size
        slots = best[self.size :][best[self.size :] < self.size]
        self._keys[slots] = keys[rows]
        for kept, x in zip(self._arrays, _arrays(batch), strict=True):
            if x.shape[1:] != kept.shape[1:]:
                raise ValueError(
                    f"The examples differ in shape: {kept.shape[1:]} and "
                    f"{x.shape[1:]}. Resize or pad them to the one size that the "
                    "budget is meant for."
                )
            for slot, row in zip(slots, rows, strict=True):
                kept[slot] = x[row]

    def chunk(self) -> Chunk:
        order = np.argsort(self._keys)[: np.isfinite(self._keys).sum()]
        arrays, count = [x[order] for x in self._arrays], len(self._layout.inputs)
        labels = self._layout.labels
        if labels is not None:
            labels = keras.tree.pack_sequence_as(labels, arrays[count:])
        return Chunk(arrays[:count], labels)


def _arrays(chunk: Chunk) -> list[np.ndarray]:
    return [x for x in keras.tree.flatten(tuple(chunk)) if x is not None]
