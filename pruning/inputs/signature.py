"""Which models have a graph to follow, and what goes in and out of it."""

from collections.abc import Mapping
from typing import Any

import keras

from unitprune.backend import sublayers
from unitprune.utils import checks

_KERAS_2 = ("tf_keras", "tensorflow.python.keras")


def graph_ends(model: Any) -> tuple[Any, Any]:
    """A model's symbolic inputs and outputs. Refuses what cannot be traced.

    A subclassed model's inputs have the shapes that it was built for, and its
    outputs are None.
    """
    if not isinstance(model, keras.Model):
        kind = f"{type(model).__module__}.{type(model).__qualname__}"
        bases = (base.__module__ for base in type(model).__mro__)
        old = any(name.startswith(_KERAS_2) for name in bases)
        raise ValueError(
            f"Expected a Keras 3 model, got {kind}{', which is Keras 2' * old}. Build "
            "or load the model with the `keras` package, version 3."
        )
    if has_graph(model) and isinstance(model, keras.Sequential):
        outputs = model.outputs
        return model.inputs[0], outputs[0] if len(outputs) == 1 else outputs
    if has_graph(model):
        return model.input, model.output
    if isinstance(model, keras.Function):
        return model.input, None
    if type(model).call is keras.Model.call:
        inner = [layer.name for layer in model.layers if isinstance(layer, keras.Model)]
        raise ValueError(
            f"Model {model.name!r} has no `call`, so it predicts nothing. Give it one, "
            f"or pass a model inside it: {checks.listing(inner) or 'there is none'}."
        )
    built = model.get_build_config() or {} if model.built else {}
    shapes = built.get("input_shape") or next(
        iter(built.get("shapes_dict", {}).values()), None
    )
    if shapes is None and model.weights and not isinstance(model, keras.Sequential):
        raise ValueError(
            f"Keras has not noted the input shape of model {model.name!r}. Give it "
            "one with `model.build(batch_shape)`."
        )
    if shapes is None:
        raise ValueError(
            f"Model {model.name!r} is not built. Start it with a `keras.Input`, or "
            "call it once on a batch of data."
        )
    return _declared(shapes, "input"), None


def input_names(model: keras.Model) -> list[str]:
    """The inputs' keys, or else their own names, in Keras's flat order."""
    inputs = graph_ends(model)[0]
    if isinstance(inputs, Mapping):
        return sorted(inputs)
    return [x.name for x in keras.tree.flatten(inputs)]


def _declared(shapes: Any, name: str) -> Any:
    if isinstance(shapes, dict):
        return {key: _declared(each, key) for key, each in shapes.items()}
    if all(size is None or checks.is_integer(size) for size in shapes):
        return keras.KerasTensor((None, *shapes[1:]), name=name)
    return [_declared(each, f"{name}_{index}") for index, each in enumerate(shapes)]


def has_graph(op: Any) -> bool:
    """Whether `op` is a model that runs its graph of layers and nothing else."""
    if isinstance(op, keras.Sequential):
        is_graph = hasattr(op, "inputs")
    else:
        is_graph = isinstance(op, keras.Model) and isinstance(op, keras.Function)
    return is_graph and sublayers.is_stock(type(op).call)
