"""Which models have a graph to follow, and what goes in and out of it."""

from typing import Any

import keras


def graph_ends(model: Any) -> tuple[Any, Any]:
    """A model's symbolic inputs and outputs. Refuses what cannot be traced."""
    if not isinstance(model, keras.Model):
        kind = f"{type(model).__module__}.{type(model).__qualname__}"
        raise ValueError(
            f"Expected a Keras 3 model, got {kind}. Build or load the model with "
            "the `keras` package, version 3."
        )
    if has_graph(model) and isinstance(model, keras.Sequential):
        outputs = model.outputs
        return model.inputs[0], outputs[0] if len(outputs) == 1 else outputs
    if has_graph(model):
        return model.input, model.output
    if isinstance(model, keras.Sequential):
        raise ValueError(
            f"Model {model.name!r} is not built. Start it with a `keras.Input`, or "
            "call `model.build(input_shape)`."
        )
    raise ValueError(
        f"Model {model.name!r} is a subclass of `keras.Model`, whose layers cannot "
        "be followed. Wrap it as a Functional model: `x = keras.Input(shape); "
        "keras.Model(x, model.call(x))`."
    )


def has_graph(op: Any) -> bool:
    """Whether `op` is a model that runs its graph of layers and nothing else."""
    if isinstance(op, keras.Sequential):
        is_graph = hasattr(op, "inputs")
    else:
        is_graph = isinstance(op, keras.Model) and isinstance(op, keras.Function)
    return is_graph and type(op).call.__module__.startswith("keras.")
