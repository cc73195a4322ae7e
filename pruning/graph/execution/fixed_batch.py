"""Runs an operation that takes one batch size on any number of examples.

They go through it a batch at a time, as in `Model.predict`: a stateful layer starts
from its stored state, and hands each batch's state to the next. The last batch is
filled with repeats, whose results are dropped.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from unitprune import backend
from unitprune.backend import isolation, sequence_masks, sublayers
from unitprune.backend.tensors import Tensor

Function = Callable[[Sequence[Tensor]], list[Tensor]]

# Within `carrying`, the value of each state variable, by its `id`.
_CARRIED = contextvars.ContextVar[dict[int, Tensor] | None]("carried", default=None)


@contextlib.contextmanager
def carrying(
    states: Sequence[keras.Variable], values: Sequence[Tensor]
) -> Iterator[dict[int, Tensor]]:
    """Within it, stateful layers start from these values in place of their own.

    Yields:
        The values by their variables' `id`, which each layer replaces as it ends.
    """
    carried = dict(zip(map(id, states), values, strict=True))
    token = _CARRIED.set(carried)
    try:
        yield carried
    finally:
        _CARRIED.reset(token)


def is_carrying() -> bool:
    """Whether any state is handed from one call to the next."""
    return bool(_CARRIED.get())


def of_states(model: keras.Layer) -> int | None:
    """The batch size of a model's stateful layers, if it has any."""
    return next((state.shape[0] for state in sublayers.states(model)), None)


def may_depend_on_it(op: Any, constants: Sequence[Any]) -> bool:
    """Whether an operation in a model of a fixed batch size may fail at another."""
    if isinstance(op, keras.Layer):
        return sublayers.runs_own_code(op) or bool(sublayers.states(op))
    has_shape = hasattr(op, "newshape") or hasattr(op, "shape")
    return has_shape or any(map(np.ndim, constants)) or not sublayers.is_stock(type(op))


def input_rows(
    op: Any, inputs: Sequence[Any], outputs: Sequence[Any], batch_size: int
) -> tuple[int, ...]:
    """The length of each of a call's inputs, from the specs of one batch.

    It is empty unless the call can be cut into batches along every first axis.
    """
    read, made = (
        [x.shape[0] if x is not None and x.shape else 0 for x in specs]
        for specs in (inputs, outputs)
    )
    by_example = all(size and size % batch_size == 0 for size in (*read, *made))
    # A layer's output may have no batch axis, as a table of positions has not.
    is_aligned = not isinstance(op, keras.Layer) or set(made) <= set(read)
    return tuple(read) if by_example and is_aligned else ()


def in_batches(op: Any, call: Function, rows: Sequence[int]) -> Function:
    """`call` for any number of examples.

    Args:
        op: The layer or operation that it runs.
        call: From the tensors of one batch to its outputs.
        rows: The length of each of those tensors in one batch.
    """
    is_layer = isinstance(op, keras.Layer)
    weights, states = (op.weights, sublayers.states(op)) if is_layer else ([], [])

    def run_all(batch: Any, values: list[Tensor], start: list[Tensor]) -> Any:
        def step(carried: list[Tensor], one: Any) -> tuple[list[Tensor], Any]:
            pairs = zip([*weights, *states], [*values, *carried], strict=True)
            with isolation.isolated(op.name, pairs) as scope:
                outputs = _separate_masks(call(_attach_masks(*one)))
            reached = list(map(scope.get_current_value, states))
            return reached, (reached, outputs)

        xs, masks = batch
        count = keras.ops.shape(xs[0])[0]
        batches = (count + rows[0] - 1) // rows[0]
        split = (
            [_split(x, batches, size) for x, size in zip(xs, rows, strict=True)],
            {i: _split(mask, batches, rows[i]) for i, mask in masks.items()},
        )
        by_batch, outputs = backend.scan(step, start, split)
        return [state[-1] for state in by_batch], keras.tree.map_structure(
            lambda y: _join(y, count * y.shape[1] // rows[0]), outputs
        )

    compiled = backend.compiled(run_all, [])

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        # As arguments, so that a caller can run the layer with other weights.
        values, start = (
            [keras.ops.convert_to_tensor(v.value, v.dtype) for v in variables]
            for variables in (weights, states)
        )
        carried = _CARRIED.get() or {}
        start = [carried.get(id(v), x) for v, x in zip(states, start, strict=True)]
        end, outputs = compiled(_separate_masks(inputs), values, start)
        carried.update(zip(map(id, states), end, strict=True))
        return _attach_masks(*outputs)

    return run


def _separate_masks(xs: Sequence[Tensor]) -> tuple[list[Tensor], dict[int, Tensor]]:
    masks = enumerate(map(sequence_masks.mask_of, xs))
    return list(xs), {index: mask for index, mask in masks if mask is not None}


def _attach_masks(xs: Sequence[Tensor], masks: dict[int, Tensor]) -> list[Tensor]:
    return [sequence_masks.with_mask(x, masks.get(index)) for index, x in enumerate(xs)]


def _split(x: Tensor, batches: Any, size: int) -> Tensor:
    """[batches, size, ...]. A tensor with no batch axis goes whole into each batch."""
    indices = keras.ops.arange(batches * size) % keras.ops.shape(x)[0]
    return keras.ops.take(x, keras.ops.reshape(indices, (-1, size)), axis=0)


def _join(y: Tensor, count: Any) -> Tensor:
    return keras.ops.reshape(y, (-1, *keras.ops.shape(y)[2:]))[:count]
