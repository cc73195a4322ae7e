"""A bounded, seeded sample of distinct examples, from one pass over any data.

An example's place in the sample comes from a hash of its inputs (bottom-k sampling).
So the data's order does not matter, and copies of an example count as one: they can
never lie on both sides of the split between fitted and held-out examples.
"""

import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import xxhash

from unitprune.inputs.examples import Chunk, Examples
from unitprune.utils import progress

FEWEST_EXAMPLES = 10
# One example in ten is held out, up to this number and this size.
_EXAMPLES_PER_HELD_OUT = 10
_MOST_HELD_OUT = 512
_HELD_OUT_BYTES = 128 * 2**20
# Data of unknown length may be endless, so reading stops at the first of these,
# though not before ten times the sample has been seen.
_MOST_BYTES_READ = 8 * 2**30
_MOST_EXAMPLES_READ = 200_000
_BYTES_AT_ONCE = 32 * 2**20


class Seen(NamedTuple):
    """Remembers some examples, by their `keys` for this seed."""

    seed: int
    keys: np.ndarray

    @classmethod
    def of(cls, chunk: Chunk, seed: int) -> "Seen":
        """Remembers a chunk's examples."""
        return cls(seed, keys(chunk, seed))

    def among(self, chunk: Chunk) -> np.ndarray:
        """True for each of a chunk's examples that is one of them."""
        return np.isin(keys(chunk, self.seed), self.keys)


def keys(chunk: Chunk, seed: int) -> np.ndarray:
    """A random number for each example, which only equal inputs share."""
    found = np.zeros(chunk.size, np.uint64)
    for index, x in enumerate(chunk.inputs):
        rows: Any = np.ascontiguousarray(x).reshape(chunk.size, -1)
        if x.dtype.kind in "OSU":
            rows = [repr(row).encode() for row in rows.tolist()]
        else:  # Without trailing zeros, so that a sequence's padding changes nothing.
            rows = (row.tobytes().rstrip(b"\0") for row in rows)
        own_seed = seed + (index << 32)
        hashes = [xxhash.xxh3_64_intdigest(row, own_seed) for row in rows]
        found ^= np.array(hashes, np.uint64)
    return found.astype(np.float64)


def draw(
    model: keras.Model, data: Any, size_for: Callable[[Chunk], int], seed: int
) -> Chunk:
    """A uniform sample of the distinct examples, in random order.

    Examples whose sample weight is 0 are left out.

    Args:
        model: The model that the data must fit.
        data: As for `Examples`.
        size_for: From the first example to the size of the sample.
        seed: For the choice.
    """
    nothing = Seen(seed, np.zeros(0))
    return _fill(Examples(model, data, once=True), size_for, nothing).chunk()


def split(sample: Chunk) -> tuple[Chunk, Chunk]:
    """A sample's held-out examples, and the others."""
    require_enough(sample.size)
    count = _held_out_count(sample.size)
    return sample.part(0, count), sample.part(count, None)


def hold_out(examples: Examples, fitted: Seen, most_read: int | None) -> Chunk:
    """Examples to hold out of training: if there are any, ones not yet `fitted` on.

    Args:
        examples: The training data.
        fitted: What the model has been fitted on so far.
        most_read: How many examples training will read, if not all.
    """

    def size_for(first: Chunk) -> int:
        return int(np.clip(_HELD_OUT_BYTES // _bytes(first), 1, _MOST_HELD_OUT))

    reservoir = _fill(examples, size_for, fitted, most_read)
    require_enough(reservoir.distinct)
    chunk = reservoir.chunk()
    if not chunk.size:
        return hold_out(examples, Seen(fitted.seed, np.zeros(0)), most_read)
    return chunk.part(0, _held_out_count(reservoir.distinct))


def require_enough(distinct: int) -> None:
    """Refuses too few examples to both fit a model and judge the result."""
    if distinct < FEWEST_EXAMPLES:
        raise ValueError(
            f"The data has {distinct} distinct example(s). It needs at least "
            f"{FEWEST_EXAMPLES}, since some are held out to judge the result; copies "
            "and examples of weight 0 do not count. Pass more: a few hundred do well."
        )


def _held_out_count(distinct: int) -> int:
    return min(distinct // _EXAMPLES_PER_HELD_OUT, _MOST_HELD_OUT)


def _fill(
    examples: Examples,
    size_for: Callable[[Chunk], int],
    skipped: Seen,
    most_read: float | None = None,
) -> "_Reservoir":
    """Offers the examples to a new reservoir, until they end or enough are read."""
    chunks = _bounded_chunks(examples)
    head = next(chunks)
    first = head.part(0, 1)
    reservoir = _Reservoir(first, size_for(first), skipped)
    warns = most_read is None
    count = 0
    if most_read is None:
        fitting = min(_MOST_BYTES_READ // _bytes(first), _MOST_EXAMPLES_READ)
        limit = max(10 * reservoir.size, fitting)
        most_read = np.inf if examples.has_known_end else limit
    with progress.if_slow("reading", None, "example") as bar:
        for chunk in itertools.chain([head], chunks):
            reservoir.offer(chunk)
            count += chunk.size
            bar.advance(chunk.size)
            if count >= most_read:
                break
    if warns and count >= most_read:
        logging.getLogger(__name__).warning(
            "The data has no known end, so the sample is from its first %d "
            "examples. If it is longer and sorted, shuffle it.",
            count,
        )
    return reservoir


def _bounded_chunks(examples: Examples) -> Iterator[Chunk]:
    """The batches, cast. A large array is cut up, so that it is never copied whole."""
    for batch in examples.batches():
        step = max(1, _BYTES_AT_ONCE // _bytes(batch.part(0, 1)))
        for start in range(0, batch.size, step):
            yield examples.cast(batch.part(start, start + step))


def _bytes(chunk: Chunk) -> int:
    return sum(x.nbytes for x in _arrays(chunk))


def _arrays(chunk: Chunk) -> list[np.ndarray]:
    return [x for x in keras.tree.flatten(tuple(chunk)) if x is not None]


def _has_weight(chunk: Chunk) -> np.ndarray:
    weights = _arrays(Chunk([], None, chunk.weights))
    each = [(w != 0).reshape(chunk.size, -1).any(axis=1) for w in weights]
    return np.any(each, axis=0) if each else np.ones(chunk.size, bool)


class _Reservoir:
    """Keeps the distinct examples with the lowest keys so far, but none `skipped`."""

    def __init__(self, first: Chunk, size: int, skipped: Seen) -> None:
        self.size, self._layout, self._skipped = size, first, skipped
        self._keys = np.full(size, np.inf)
        self._offered: list[np.ndarray] = []
        # Text of a fixed width would cut off a later, longer one.
        self._arrays = [
            np.empty((size, *x.shape[1:]), object if x.dtype.kind in "SU" else x.dtype)
            for x in _arrays(first)
        ]

    @property
    def distinct(self) -> int:
        """The number of distinct examples that were offered."""
        return len(np.unique(np.concatenate(self._offered)))

    def offer(self, batch: Chunk) -> None:
        rows = np.flatnonzero(_has_weight(batch))
        offered, first = np.unique(keys(batch, self._skipped.seed)[rows], True)
        self._offered.append(offered)
        is_low = offered < self._keys.max()
        offered, rows = offered[is_low], rows[first[is_low]]
        if not len(rows):
            return
        is_new = ~np.isin(offered, np.concatenate([self._keys, self._skipped.keys]))
        offered, rows = offered[is_new], rows[is_new]
        order = np.argpartition(np.concatenate([self._keys, offered]), self.size - 1)
        staying, leaving = order[: self.size], order[self.size :]
        entering = staying[staying >= self.size] - self.size
        slots = leaving[leaving < self.size]
        self._keys[slots] = offered[entering]
        for kept, x in zip(self._arrays, _arrays(batch), strict=True):
            if x.shape[1:] != kept.shape[1:]:
                raise ValueError(
                    f"The examples differ in shape: {kept.shape[1:]} and "
                    f"{x.shape[1:]}. Resize or pad them to the one size that the "
                    "budget is meant for."
                )
            kept[slots] = x[rows[entering]]

    def chunk(self) -> Chunk:
        order = np.argsort(self._keys)[: np.isfinite(self._keys).sum()]
        arrays = (x[order] for x in self._arrays)
        filled = keras.tree.map_structure(
            lambda x: x if x is None else next(arrays), tuple(self._layout)
        )
        return Chunk(*filled)
