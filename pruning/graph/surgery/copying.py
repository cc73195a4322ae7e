"""Copies one layer: its settings, the kept part of its weights, and its state."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from unitprune.backend import keras_internals, sublayers
from unitprune.backend.tensors import to_numpy
from unitprune.graph.execution import vocabularies
from unitprune.graph.groups.structure import Keep, Structure
from unitprune.utils import checks

_LIVE_SETTINGS = ("activation", "_initializer", "_regularizer", "_constraint")

VariablePair = tuple[keras.Variable, keras.Variable]


def copy_op(old: Any, changes: dict[str, Any]) -> Any:
    """A new, unbuilt layer or operation like this one, with some settings changed."""
    # A Lambda's config would hold its function as code, without its globals.
    if isinstance(old, keras.layers.Lambda):
        return old
    kind: Any = sublayers.stock_class(old)
    try:
        new = kind.from_config({**_config(kind, old), **changes})
        if isinstance(old, keras.Layer):
            new.name = old.name  # A user's `get_config` may leave it out.
            vocabularies.transfer(old, new)
        return new
    except (
        AttributeError,
        KeyError,
        NotImplementedError,
        TypeError,
        ValueError,
    ) as error:
        if not changes and not getattr(old, "variables", None):
            return old
        if not changes:
            return keras_internals.duplicate(old)
        raise ValueError(
            f"Cannot copy layer {old.name!r} ({type(old).__name__}) from its config. "
            "Give it a `get_config` that its `from_config` accepts. "
            f"({checks.cause(error)})"
        ) from error


def _config(kind: Any, op: Any) -> dict[str, Any]:
    config = kind.get_config(op)
    if not sublayers.is_stock(kind):
        return config
    for key in [key for key in config if key.endswith(_LIVE_SETTINGS)]:
        live = getattr(op, key, None)
        if isinstance(live, keras.initializers.Constant) and np.ndim(live.value):
            del config[key]  # It has the old shape, and the weights get copied.
        elif live is not None and not isinstance(live, keras.Layer):
            config[key] = live  # A user's own object need not be registered.
    return config


def paired_weights(
    old: keras.Layer, new: keras.Layer, gains_bias: bool
) -> list[VariablePair]:
    """Each weight of a layer with its built copy's. A bias that is new is set to 0."""
    _enable_lora(old, new)
    targets = new.weights
    if gains_bias:
        targets = [weight for weight in targets if weight.name != "bias"]
        for bias in (weight for weight in new.weights if weight.name == "bias"):
            bias.assign(keras.ops.zeros_like(bias))
    if len(old.weights) != len(targets):
        raise ValueError(
            f"Cannot copy layer {old.name!r} ({type(old).__name__}): its config "
            f"gives a layer with {len(targets)} weights, and it has "
            f"{len(old.weights)}. Make its `get_config` complete, and create its "
            "weights in `build`."
        )
    return list(zip(old.weights, targets, strict=True))


def _enable_lora(old: keras.Layer, new: keras.Layer) -> None:
    """Gives a copy the LoRA that an attention layer's config leaves out."""
    copies = dict(sublayers.walk(new))
    for path, layer in sublayers.walk(old):
        copy = copies.get(path)
        if copy is not None and getattr(layer, "lora_enabled", False):
            if not copy.lora_enabled:
                copy.enable_lora(layer.lora_rank, a_initializer="zeros")
            copy.lora_alpha = layer.lora_alpha  # Keras 3.15's `build` resets it.


def paired_non_weights(old: keras.Layer, new: keras.Layer) -> Iterator[VariablePair]:
    """The states of a layer's random generators and metrics, each with its copy's."""
    return zip(_non_weights(old), _non_weights(new), strict=False)


def _non_weights(layer: keras.Layer) -> list[keras.Variable]:
    weights = set(map(id, layer.weights))
    return [variable for variable in layer.variables if id(variable) not in weights]


def narrowed(
    structure: Structure, keep: Keep, variable: keras.Variable, value: np.ndarray
) -> np.ndarray:
    """The part of a variable's value that belongs to the units in `keep`."""
    declared = structure.weights.get(id(variable))
    for axis, ids in enumerate(declared.axes if declared else ()):
        if ids is not None and not keep[ids].all():
            value = np.compress(keep[ids], value, axis)
    return value


def copy_variable(
    structure: Structure,
    keep: Keep,
    layer: keras.Layer,
    source: keras.Variable,
    target: keras.Variable,
) -> None:
    """Fills `target` with the kept part of one of a layer's weights."""
    value = narrowed(structure, keep, source, to_numpy(source.value))
    if value.shape != tuple(target.shape):
        raise ValueError(
            f"The narrow copy of {layer.name!r} wants {source.name!r} in shape "
            f"{tuple(target.shape)}, but its rule gives {value.shape}. The rule must "
            "declare every weight and width that has units."
        )
    target.assign(value)
    target.trainable = source.trainable


def copy_state(old: keras.Layer, new: keras.Layer) -> None:
    """Gives a copy with weights the state that a layer holds outside of those."""
    for source, target in zip(*map(sublayers.states, (old, new)), strict=True):
        target.assign(source)
    for _, each in sublayers.walk(new):
        if isinstance(each, keras.layers.Normalization) and each.built:
            each.finalize_state()
