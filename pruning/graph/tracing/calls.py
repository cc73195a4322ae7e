"""Visits a Functional model's calls in order, through Keras's public API alone."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from unitprune.graph.execution.nodes import Arguments, Ref

# From an operation and its arguments to its outputs. Tensors are `Ref`s in both.
Visitor = Callable[[Any, Arguments], Any]


class _StandIn(keras.Operation):
    """Takes a layer's place in a clone, so that the layer itself is not called."""

    def compute_output_spec(self, inputs: Any, outputs: Any) -> Any:
        return outputs.made


class _Outputs:
    """Hides a stand-in's outputs from Keras, which would take them for inputs."""

    def __init__(self, made: Any) -> None:
        self.made = made


def visit(view: keras.Model, inputs: Sequence[Ref], visitor: Visitor) -> Any:
    """Calls the visitor for each call, and returns the model's outputs as `Ref`s.

    Args:
        view: An uncompiled Functional model.
        inputs: What stands for its inputs.
        visitor: It may give None for an output.
    """
    # Holds the clone's tensors too, so that their ids stay theirs.
    seen: dict[int, tuple[Ref, keras.KerasTensor]] = {}

    def symbol(ref: Ref | None, tensor: Any = None) -> keras.KerasTensor | None:
        if ref is None:
            return None
        tensor = keras.KerasTensor((None,), name="step") if tensor is None else tensor
        seen[id(tensor)] = ref, tensor
        return tensor

    def to_refs(structure: Any) -> Any:
        return keras.tree.map_structure(
            lambda x: seen[id(x)][0] if id(x) in seen else x, structure
        )

    def call(op: Any, /, *args: Any, **kwargs: Any) -> Any:
        made = keras.tree.map_structure(symbol, visitor(op, to_refs((args, kwargs))))
        read = [x for x in keras.tree.flatten((args, kwargs)) if id(x) in seen]
        return _StandIn(name=f"step_{len(seen)}")(read, _Outputs(made))

    pairs = zip(inputs, view.inputs, strict=True)
    starts = [symbol(ref, keras.Input((), name=x.name)) for ref, x in pairs]
    clone = keras.models.clone_model(
        view,
        input_tensors=keras.tree.pack_sequence_as(view.input, starts),
        clone_function=lambda op: op,
        call_function=call,
    )
    return to_refs(clone.output)
