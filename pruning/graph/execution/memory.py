"""The tensors that exist only inside a call, such as attention's scores."""

import dataclasses
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from unitprune.backend import keras_internals, shapes, sublayers
from unitprune.graph.execution.nodes import Node, Piece, fill

# A prime batch size, by which the tensors that grow with the batch can be told.
_BATCH = 1009
_ATTENDING = (
    keras.layers.AdditiveAttention,
    keras.layers.Attention,
    keras.layers.GroupQueryAttention,
    keras.layers.MultiHeadAttention,
)


def inner_values(
    nodes: Sequence[Node], specs: Sequence[keras.KerasTensor], batch_size: int
) -> Iterator[int]:
    """The number of values for one example, in each tensor that some nodes hide.

    Args:
        nodes: A network's nodes.
        specs: Its tensors.
        batch_size: The number of examples in those.
    """
    traced: dict[Any, list[int]] = {}
    for node in nodes:
        inputs = [specs[tensor] for tensor in node.inputs]
        if isinstance(node.op, Piece):
            args, kwargs = fill(node.arguments, inputs)
            yield from (x // batch_size for x in node.op.inner_values(*args, **kwargs))
        elif _may_hide_much(node.op):
            key = _work(node, inputs)
            if key not in traced:
                traced[key] = _traced(node, inputs, batch_size)
            yield from traced[key]


def _may_hide_much(op: Any) -> bool:
    if not isinstance(op, keras.Layer):
        return type(op).__name__ == "DotProductAttention"
    holds_layers = isinstance(op, keras.Model | keras.layers.Wrapper)
    return holds_layers or isinstance(op, _ATTENDING) or sublayers.runs_own_code(op)


def _work(node: Node, inputs: Sequence[keras.KerasTensor]) -> Any:
    """Equal for the repeated blocks of a model, so that one trace serves them all."""
    weights = tuple(tuple(w.shape) for w in getattr(node.op, "weights", ()))
    kind = type(node.op) if weights else id(node.op)
    return kind, weights, tuple(x.shape for x in inputs)


def _traced(
    node: Node, inputs: Sequence[keras.KerasTensor], batch_size: int
) -> list[int]:
    batch = batch_size if node.fixed_rows else _BATCH
    given = [list(x.shape) for x in inputs]
    for shape in given:
        shape[:1] = [size and size * batch // batch_size for size in shape[:1]]
    # Whatever `call` stores goes to a copy.
    node = dataclasses.replace(node, op=keras_internals.shallow_copy(node.op))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = shapes.inside(node, given, [x.dtype for x in inputs])
    except Exception:  # A user's layer can raise anything, and may run only eagerly.
        return []
    counts = (math.prod(size or 1 for size in shape) for shape in found)
    return [count // batch for count in counts if count % batch == 0]
