"""Users' data, in any form that Keras takes, as training batches for the loop."""

import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from unitprune.graph.examples import Chunk, Examples
from unitprune.graph.signature import graph_ends
from unitprune.methods.objective import Objective


def require_end(data: Any, steps: int | None) -> None:
    """Refuses data that may never end, unless an epoch's length is given."""
    endless = (
        isinstance(data, tf.data.Dataset)
        and data.cardinality() == tf.data.INFINITE_CARDINALITY
    )
    if steps is None and (endless or isinstance(data, Iterator)):
        raise ValueError("The data may have no end, so pass `steps_per_epoch`.")


class Batches:
    """Arrays are shuffled anew for each epoch. A dataset is read in its own order.

    Args:
        model: The model.
        data: As for `Examples`.
        objective: Checks the labels. None leaves them out.
        size: The batch size.
        steps: The batches in an epoch, if not those of one pass.

    Attributes:
        steps: The batches in an epoch.
    """

    def __init__(
        self,
        model: keras.Model,
        data: Any,
        objective: Objective | None,
        size: int,
        steps: int | None = None,
    ) -> None:
        self._examples, self._objective = Examples(model, data), objective
        self._layout = graph_ends(model)[0]
        self._size = size if steps else min(size, self._examples.size())
        self.steps = steps or self._examples.size() // self._size
        self._signature = tf.nest.map_structure(
            lambda x: tf.TensorSpec((None, *x.shape[1:]), x.dtype),
            self._pair(self._examples.first(1)),
        )

    def dataset(self, seed: int) -> tf.data.Dataset:
        """Endless `(x, y)` batches."""
        return tf.data.Dataset.from_generator(
            lambda: map(self._pair, self._chunks(np.random.default_rng(seed))),
            output_signature=self._signature,
        ).prefetch(2)

    def _chunks(self, rng: np.random.Generator) -> Iterator[Chunk]:
        examples = self._examples
        whole, *more = itertools.islice(examples.batches(), 2)
        while more:
            # A few examples at the end would make a poor batch for batch norm.
            for number, chunk in enumerate(examples.chunks(self._size)):
                if 2 * chunk.size > self._size or not number:
                    yield chunk
        while True:
            order, size = rng.permutation(whole.size), min(self._size, whole.size)
            for rows in order[: whole.size // size * size].reshape(-1, size):
                yield examples.cast(whole.take(np.sort(rows)))

    def _pair(self, chunk: Chunk) -> tuple[Any, Any]:
        x = keras.tree.lists_to_tuples(
            keras.tree.pack_sequence_as(self._layout, chunk.inputs)
        )
        return x, () if self._objective is None else tuple(
            self._objective.labels(chunk)
        )
