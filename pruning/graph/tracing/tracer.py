"""Turns a Keras model into a `Network`."""

from collections.abc import Sequence
from typing import Any

import keras

from unitprune.graph.execution import tolerance, vocabularies
from unitprune.graph.execution.network import Network
from unitprune.graph.tracing import subclasses, verify
from unitprune.graph.tracing.recorder import Recorder, Shape, refusal
from unitprune.inputs.examples import Examples
from unitprune.inputs.signature import graph_ends

_MISMATCH = "computes something else than the graph that its `call` gives"


def trace(model: keras.Model, examples: Examples | None = None) -> Network:
    """Traces a model and leaves it untouched.

    Args:
        model: A built model.
        examples: They give the input sizes that the model leaves open.
    """
    declared = keras.tree.flatten(graph_ends(model)[0])
    if examples is not None:
        inputs = examples.first(1).inputs
        return trace_at(model, [x.shape[1:] for x in inputs], examples)
    if any(None in x.shape[1:] for x in declared):
        raise ValueError(
            f"Model {model.name!r} leaves its input size open "
            f"({', '.join(str(x.shape) for x in declared)}). Pass `data=` with an "
            "example of the size that you will use."
        )
    return trace_at(model, [x.shape[1:] for x in declared])


def trace_like(model: keras.Model, network: Network) -> Network:
    """Traces a rebuilt model at the input sizes of its original's network."""
    shapes = [network.specs[t].shape[1:] for t in network.inputs]
    return Recorder(dict(network.closed), network.texts).network(
        model, _declared(model, shapes, None), shapes
    )


def trace_at(
    model: keras.Model, shapes: Sequence[Shape], examples: Examples | None = None
) -> Network:
    """Traces a model for examples of the given shapes, one for each input."""
    declared, closed = _declared(model, shapes, examples), dict[type, str]()
    first = examples.first(vocabularies.TEXT_EXAMPLES).inputs if examples else []
    texts = vocabularies.some_texts(first)
    while True:
        network = Recorder(closed, texts).network(model, declared, shapes)
        probe = tolerance.probe(network, examples)
        if (culprit := verify.first_mismatch(network, probe)) is None:
            return network
        if culprit is model:
            is_random = subclasses.DRAWS in network.losses
            raise refusal(model, subclasses.DRAWS if is_random else _MISMATCH)
        closed[type(culprit)] = _MISMATCH


def _declared(
    model: keras.Model, shapes: Sequence[Shape], examples: Examples | None
) -> Any:
    """A model's inputs. Those of a subclass follow the data, where there is some."""
    declared, outputs = graph_ends(model)
    if outputs is not None or examples is None:
        return declared
    specs = [
        keras.KerasTensor(
            [
                size if size == given else None
                for size, given in zip(x.shape, (0, *shape), strict=True)
            ],
            values.dtype.name,
            name=x.name,
        )
        for x, shape, values in zip(
            keras.tree.flatten(declared), shapes, examples.first(1).inputs, strict=True
        )
    ]
    return keras.tree.pack_sequence_as(declared, specs)
