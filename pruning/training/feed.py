"""Users' data, in any form that Keras takes, as training batches for the loop."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from unitprune import backend
from unitprune.inputs.examples import Chunk, Examples
from unitprune.inputs.sampling import Seen
from unitprune.inputs.signature import graph_ends
from unitprune.methods.task.description import Targets
from unitprune.utils.lazy_tensorflow import tf

# A dataset is shuffled within blocks of this size. Sorted batches would give batch
# norm wrong statistics.
_BLOCK_BYTES = 128 * 2**20


def require_end(examples: Examples, is_generator: bool, steps: int | None) -> None:
    """Refuses data that may never end, unless an epoch's length is given."""
    if steps is None and (is_generator or examples.is_endless):
        raise ValueError("The data may have no end, so pass `steps_per_epoch`.")


class Batches:
    """Training batches, shuffled anew for each epoch.

    Args:
        model: The model.
        data: As for `Examples`.
        targets: Gives a chunk's labels and weights, checked.
        size: The batch size.
        steps: The batches in an epoch, if not those of one pass.
        held_out: Examples to leave out.

    Attributes:
        size: The batch size, which is smaller if the data is.
        steps: The batches in an epoch.
    """

    def __init__(
        self,
        model: keras.Model,
        data: Any,
        targets: Callable[[Chunk], Targets],
        size: int,
        steps: int | None = None,
        held_out: Seen | None = None,
    ) -> None:
        self._examples, self._targets = Examples(model, data), targets
        self._layout, self._held_out = graph_ends(model)[0], held_out
        left_out = 0 if held_out is None else len(held_out.keys)
        count = steps * size if steps else self._examples.size() - left_out
        self.size = min(size, count)
        self.steps = count // self.size
        first = self._examples.first(1)
        fitting = _BLOCK_BYTES // sum(x.nbytes for x in first.inputs)
        self._block_size = max(self.size, min(fitting, count + left_out))
        self._example = self._pair(first)

    def dataset(self, seed: int) -> Iterable[tuple[Any, Targets]]:
        """Endless inputs and `Targets`. On TensorFlow, it is a `tf.data.Dataset`."""

        def batches() -> Iterator[tuple[Any, Targets]]:
            return map(self._pair, self._chunks(np.random.default_rng(seed)))

        if not backend.is_tensorflow():
            return batches()
        specs = tf.nest.map_structure(
            lambda x: tf.TensorSpec((None, *x.shape[1:]), _dtype(x)), self._example
        )
        return tf.data.Dataset.from_generator(batches, output_signature=specs).prefetch(
            2
        )

    def _chunks(self, rng: np.random.Generator) -> Iterator[Chunk]:
        examples = self._examples
        while True:
            is_first = True
            blocks = examples.endless_chunks(self._block_size)
            for block in examples.batches() if examples.is_one_batch else blocks:
                order = rng.permutation(self._trained_rows(block))
                for start in range(0, len(order), self.size):
                    rows = np.sort(order[start : start + self.size])
                    # A few examples at the end would make a poor batch for batch norm.
                    if is_first or 2 * len(rows) > self.size:
                        yield examples.cast(block.take(rows))
                    is_first = False

    def _trained_rows(self, block: Chunk) -> np.ndarray:
        """The indices of a block's examples that are not held out."""
        if self._held_out is None:
            return np.arange(block.size)
        starts = range(0, block.size, self._block_size)
        pieces = (block.part(start, start + self._block_size) for start in starts)
        is_held = [self._held_out.among(self._examples.cast(piece)) for piece in pieces]
        return np.flatnonzero(~np.concatenate(is_held))

    def _pair(self, chunk: Chunk) -> tuple[Any, Targets]:
        x = keras.tree.pack_sequence_as(self._layout, chunk.inputs)
        return keras.tree.lists_to_tuples(x), self._targets(chunk)


def _dtype(x: np.ndarray) -> Any:
    return tf.string if x.dtype.kind in "OSU" else x.dtype
