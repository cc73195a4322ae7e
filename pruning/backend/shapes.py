"""The shapes of the tensors that a function makes, from its graph alone."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from unitprune.utils.lazy_tensorflow import tf

Shape = Sequence[int | None]


def inside(
    function: Callable[..., Any], shapes: Sequence[Shape], dtypes: Sequence[str]
) -> list[Shape]:
    """The shapes in `function(inputs)`, for a list of inputs of these kinds.

    PyTorch has no graph to read, so there the list is empty.
    """
    readers = {"tensorflow": _in_tensorflow, "jax": _in_jax}
    read = readers.get(keras.backend.backend())
    return read(function, shapes, dtypes) if read else []


def _in_tensorflow(
    function: Callable[..., Any], shapes: Sequence[Shape], dtypes: Sequence[str]
) -> list[Shape]:
    specs = list(map(tf.TensorSpec, shapes, dtypes))
    graph = tf.function(lambda xs: function(xs)).get_concrete_function(specs).graph
    definition = graph.as_graph_def(add_shapes=True)
    # The library has the bodies of loops, branches and nested functions.
    bodies = [definition.node, *(f.node_def for f in definition.library.function)]
    return [
        [max(axis.size, 1) for axis in shape.dim]
        for body in bodies
        for operation in body
        if "_output_shapes" in operation.attr
        for shape in operation.attr["_output_shapes"].list.shape
    ]


def _in_jax(
    function: Callable[..., Any], shapes: Sequence[Shape], dtypes: Sequence[str]
) -> list[Shape]:
    import jax
    import jax.extend

    specs = list(map(jax.ShapeDtypeStruct, shapes, dtypes))
    waiting, found = [jax.make_jaxpr(lambda xs: function(xs))(specs).jaxpr], []
    while waiting:
        program = waiting.pop()
        found += [x.aval.shape for step in program.eqns for x in step.outvars]
        waiting += jax.extend.core.subjaxprs(program)
    return found
