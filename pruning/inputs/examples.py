"""Reads users' data, in any form that Keras takes, as even NumPy chunks."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from unitprune.backend.tensors import to_numpy
from unitprune.inputs.signature import graph_ends, input_names
from unitprune.utils import progress
from unitprune.utils.workers import ALONE, Workers

# Data of unknown length that is still going after this much is taken as endless. A
# generator's batches are kept in memory, so it gets less room.
_MOST_EXAMPLES = 2_000_000
_MOST_BYTES = 64 * 2**30
_MOST_GENERATOR_BYTES = 4 * 2**30
_KERAS_BATCH_SIZE = 32
_INFINITE_CARDINALITY = -1  # Of a `tf.data.Dataset`.


class Chunk(NamedTuple):
    """Some examples: an array for each model input, and any labels and weights."""

    inputs: list[np.ndarray]
    labels: Any
    weights: Any = None

    @property
    def size(self) -> int:
        """The number of examples."""
        return len(self.inputs[0])

    def part(self, start: int, stop: int | None) -> "Chunk":
        """A slice of the examples."""
        return self.take(slice(start, stop))

    def take(self, rows: Any) -> "Chunk":
        """The examples at a slice, or at some indices."""
        return _map(lambda x: x[rows], self)


class Examples:
    """Data for one model, which can be read any number of times.

    Args:
        model: The model that the data must fit.
        data: Arrays `x`, `(x, y)` or `(x, y, weights)`, or batches of them from a
            `tf.data.Dataset`, a `PyDataset`, a list or a generator. A generator's
            batches are kept as they are read.
        count: The number of examples, if known.
        once: Whether one pass is enough, so that nothing need be kept.
        workers: The processes that share the passes of `own_chunks`.
    """

    _data: Any
    count: int | None
    workers: Workers

    def __init__(
        self,
        model: keras.Model,
        data: Any,
        count: int | None = None,
        once: bool = False,
        workers: Workers = ALONE,
    ):
        if isinstance(data, Examples):
            data, count, workers = data._data, data.count, data.workers
        elif isinstance(data, Chunk):
            count = data.size
        structure, outputs = graph_ends(model)
        # A subclassed model fixes neither the sizes nor the dtypes of its inputs.
        self._is_free = outputs is None
        self._inputs = keras.tree.flatten(structure)
        self._names = input_names(model)
        self._data = _Replay(data) if isinstance(data, Iterator) and not once else data
        self.count, self.workers = count, workers

    def cached(self, most_bytes: int) -> "Examples":
        """The same examples, held in memory after their first pass if they fit."""
        cached = copy.copy(self)
        cached._data = _Cache(self, most_bytes)
        return cached

    def first(self, size: int) -> Chunk:
        """The first examples, at most `size` and at most one batch of them."""
        return self.cast(next(self.batches()).part(0, size))

    def head(self, size: int) -> Chunk:
        """The first examples, at most `size`, from as many batches as that takes."""
        return next(self.endless_chunks(size))

    def size(self) -> int:
        """The number of examples, counted if it is not known yet."""
        if self.count is None:
            self.count = sum(batch.size for batch in self._finite_batches())
        return self.count

    @property
    def has_known_end(self) -> bool:
        """Whether the data says how long it is."""
        try:
            return self.count is not None or len(self._data) >= 0
        except (NotImplementedError, TypeError):
            return False

    @property
    def is_endless(self) -> bool:
        """Whether the data says that it has no end, as `dataset.repeat()` does."""
        data = self._data
        if isinstance(data, keras.utils.PyDataset):
            return data.num_batches is None
        is_dataset = hasattr(data, "element_spec") and hasattr(data, "cardinality")
        return is_dataset and int(data.cardinality()) == _INFINITE_CARDINALITY

    def require_end(self, what: str) -> None:
        """Refuses endless data. If only counting can tell, it counts."""
        if not self.has_known_end:
            self.count = sum(batch.size for batch in self._finite_batches(what))

    def chunks(self, size: int, title: str | None = None) -> Iterator[Chunk]:
        """All examples, `size` at a time, however they were batched.

        With a `title`, a slow pass shows a progress bar.
        """
        return self._counted(_rebatch(self._finite_batches(), size), title)

    def endless_chunks(self, size: int) -> Iterator[Chunk]:
        """Likewise, for a caller that stops by itself."""
        return map(self.cast, _rebatch(self.batches(), size))

    def keras_batches(self, title: str, size: int | None) -> Iterator[Chunk]:
        """All examples, in the batches that `Model.evaluate` makes for this `size`."""
        if self.is_one_batch:
            return self.chunks(size or _KERAS_BATCH_SIZE, title)
        return self._counted(self._finite_batches(), title)

    def _counted(self, chunks: Iterable[Chunk], title: str | None) -> Iterator[Chunk]:
        count = 0
        with progress.if_slow(title, self.count, "example") as bar:
            for chunk in chunks:
                yield self.cast(chunk)
                count += chunk.size
                bar.advance(chunk.size)
        self.count = count

    def _finite_batches(self, what: str = "The data") -> Iterator[Chunk]:
        advice = "Leave out `.repeat()`, or `.take()` some batches."
        if self.is_endless:
            raise ValueError(f"{what} has no end, but must be read whole. {advice}")
        is_kept = isinstance(self._data, _Replay)
        bytes_left = _MOST_GENERATOR_BYTES if is_kept else _MOST_BYTES
        count = 0
        is_limited = not self.has_known_end
        for batch in self.batches():
            yield batch
            count += batch.size
            bytes_left -= sum(x.nbytes for x in batch.inputs)
            if is_limited and (count > _MOST_EXAMPLES or bytes_left < 0):
                raise ValueError(
                    f"{what} has not ended after {count:,} examples, but must be read "
                    f"whole. {advice} If it is really that long, pass a dataset that "
                    "knows its length (`tf.data.experimental.assert_cardinality`)."
                )

    def own_chunks(self, size: int, title: str) -> Iterator[tuple[int, Chunk]]:
        """This process's share of the `chunks`, each with its number."""
        numbered = enumerate(self.chunks(size, title))
        return itertools.islice(numbered, self.workers.index, None, self.workers.size)

    def cast(self, chunk: Chunk) -> Chunk:
        """A chunk whose inputs have the model's dtypes."""
        inputs = [
            x.astype(self._dtype(x, declared), copy=False)
            for x, declared in zip(chunk.inputs, self._inputs, strict=True)
        ]
        return chunk._replace(inputs=inputs)

    def _dtype(self, x: np.ndarray, declared: keras.KerasTensor) -> Any:
        if declared.dtype == "string" or (self._is_free and x.dtype.kind not in "iuf"):
            return x.dtype
        return "int32" if self._is_free and x.dtype.kind == "i" else declared.dtype

    def batches(self) -> Iterator[Chunk]:
        """The batches as they come, not yet `cast`. No array is copied."""
        empty = True
        for batch in self._raw_batches():
            chunk = self._read(batch)
            if chunk.size:
                empty = False
                yield chunk
        if empty:
            raise ValueError("The data is empty. Pass at least one example.")

    def _raw_batches(self) -> Iterable[Any]:
        data = self._data
        if isinstance(data, keras.utils.PyDataset):
            indices = itertools.islice(itertools.count(), data.num_batches)
            return (data[index] for index in indices)
        if isinstance(data, str | bytes) or not isinstance(data, Iterable):
            raise ValueError(
                "Expected data as arrays, `(x, y)`, or a dataset or list of "
                f"batches, got {data!r}."
            )
        return [data] if self.is_one_batch else data

    @property
    def is_one_batch(self) -> bool:
        """Whether the data is arrays, and not a series of batches."""
        data = self._data
        if not isinstance(data, list):
            return isinstance(data, tuple | Mapping) or hasattr(data, "shape")
        if not data or isinstance(data[0], tuple | Mapping):
            return False
        if not hasattr(data[0], "shape"):
            return not any(hasattr(x, "shape") for x in keras.tree.flatten(data[0]))
        return len(data) == len(self._inputs)

    def _read(self, batch: Any) -> Chunk:
        if isinstance(batch, Chunk):
            return batch
        x, labels, weights = batch, None, None
        several = len(self._inputs) > 1
        only_inputs = several and len(keras.tree.flatten(batch)) == len(self._inputs)
        if isinstance(batch, tuple) and not only_inputs:
            x, labels, weights = keras.utils.unpack_x_y_sample_weight(batch)
        by_column = hasattr(x, "columns") and set(self._names) <= set(x.columns)
        if isinstance(x, Mapping) or by_column:
            arrays = self._by_name(x)
        elif several or (isinstance(x, list | tuple) and hasattr(x[0], "shape")):
            arrays = keras.tree.flatten(x)
        else:
            arrays = [x]
        if len(arrays) != len(self._inputs):
            raise ValueError(
                f"The model has {len(self._inputs)} input(s), but the data has "
                f"{len(arrays)} array(s). Give labelled data as a tuple `(x, y)`."
            )
        chunk = Chunk(
            [
                _checked_input(x, y, self._is_free)
                for x, y in zip(arrays, self._inputs, strict=True)
            ],
            _arrays(labels),
            _arrays(weights),
        )
        sizes = {len(a) for a in keras.tree.flatten(tuple(chunk)) if a is not None}
        if len(sizes) > 1:
            raise ValueError(
                f"The data's arrays differ in length: {sorted(sizes)}. Each must "
                "have one row for each example."
            )
        return chunk

    def _by_name(self, x: Any) -> list[Any]:
        """The values for each input, from a dict or a data frame."""
        missing = [name for name in self._names if name not in x or x[name] is None]
        if missing:
            raise ValueError(
                f"The data has no {missing}; it has {list(x)}. Give values for every "
                "input, optional ones too: the result must hold for all of them."
            )
        return [x[name] for name in self._names]


class _Replay:
    """A generator that starts again at each pass."""

    def __init__(self, source: Iterator[Any]) -> None:
        self._source = source

    def __iter__(self) -> Iterator[Any]:
        self._source, again = itertools.tee(self._source)
        return again


class _Cache:
    """Batches that are read from their source until one pass has been kept whole."""

    def __init__(self, source: Examples, most_bytes: int) -> None:
        self._source, self._most_bytes = source, most_bytes
        self._kept: list[Chunk] = []

    def __iter__(self) -> Iterator[Chunk]:
        return iter(self._kept) if self._kept else self._read()

    def _read(self) -> Iterator[Chunk]:
        kept, size = list[Chunk](), 0
        for batch in self._source.batches():
            yield batch
            size += sum(x.nbytes for x in batch.inputs)
            kept.append(batch)
            if size > self._most_bytes:
                kept.clear()
        self._kept = kept


def _arrays(labels: Any) -> Any:
    if labels is None:
        return None
    if not any(hasattr(x, "shape") for x in keras.tree.flatten(labels)[:1]):
        if isinstance(labels, list) and None not in labels[:1]:
            return np.asarray(labels)
        if isinstance(labels, Mapping):
            return {name: _arrays(each) for name, each in labels.items()}
    return keras.tree.map_structure(lambda x: x if x is None else to_numpy(x), labels)


def _checked_input(
    values: Any, declared: keras.KerasTensor, any_size: bool
) -> np.ndarray:
    """Checks the values for one input. Like Keras, it adds a last axis of size 1."""
    x = to_numpy(values)
    if x.ndim == len(declared.shape) - 1 and declared.shape[-1] == 1:
        x = x[..., None]
    if x.ndim != len(declared.shape) or any(
        wanted not in (None, size) and not any_size
        for wanted, size in zip(declared.shape[1:], x.shape[1:], strict=True)
    ):
        raise ValueError(
            f"Input {declared.name!r} takes batches of shape {declared.shape}, but "
            f"the data has shape {x.shape}. Batch the data, and check its size."
        )
    return x


def _map(function: Any, *chunks: Chunk) -> Chunk:
    def apply(*arrays: np.ndarray | None) -> np.ndarray | None:
        return None if arrays[0] is None else function(*arrays)

    fields = zip(*chunks, strict=True)
    return Chunk(*(keras.tree.map_structure(apply, *each) for each in fields))


def _join(chunks: list[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    return _map(lambda *xs: np.concatenate(xs), *chunks)


def _rebatch(batches: Iterable[Chunk], size: int) -> Iterator[Chunk]:
    waiting: list[Chunk] = []
    held = 0
    for batch in batches:
        shapes = [x.shape[1:] for x in batch.inputs]
        if waiting and shapes != [x.shape[1:] for x in waiting[0].inputs]:
            yield _join(waiting)
            waiting, held = [], 0
        while held + batch.size >= size:
            yield _join([*waiting, batch.part(0, size - held)])
            batch, waiting, held = batch.part(size - held, None), [], 0
        if batch.size:
            waiting.append(batch)
            held += batch.size
    if waiting:
        yield _join(waiting)
