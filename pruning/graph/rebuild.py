"""Builds a narrower copy of a model from stock layers, scope by scope."""

from collections.abc import Collection
from typing import Any

import keras
import numpy as np

from unitprune.graph.network import Node, Scope, fill, refs
from unitprune.graph.structure import Keep, Structure

_LIVE_SETTINGS = ("activation", "_initializer", "_regularizer", "_constraint")


def rebuild(
    structure: Structure, keep: Keep, add_biases: Collection[Node] = ()
) -> keras.Model:
    """A copy with only the units in `keep`. It is not checked: see `shrink`.

    Args:
        structure: The model's structure.
        keep: The units that stay.
        add_biases: Layers whose copies get a bias of zeros.
    """
    builder = _Builder(structure, keep, {id(node.op) for node in add_biases})
    model = builder.model(structure.network.root)
    # Setting a model's flag sets its layers' too, so go from the outside in.
    for old, new in builder.copies.values():
        if isinstance(new, keras.Layer) and new.trainable != old.trainable:
            new.trainable = old.trainable
    for old, new in builder.layers:
        builder.copy_weights(old, new)
    return model


def narrowed(
    structure: Structure, keep: Keep, variable: keras.Variable, value: np.ndarray
) -> np.ndarray:
    """The part of a variable's value that belongs to the units in `keep`."""
    declared = structure.weights.get(id(variable))
    for axis, ids in enumerate(declared.axes if declared else ()):
        if ids is not None and not keep[ids].all():
            value = np.compress(keep[ids], value, axis)
    return value


class _Builder:
    def __init__(self, structure: Structure, keep: Keep, biased: set[int]) -> None:
        self._structure = structure
        self._keep = keep
        self._biased = biased
        # Each original with its copy: models come before what they hold.
        self.copies: dict[int, tuple[Any, Any]] = {}
        self.layers: list[tuple[keras.Layer, keras.Layer]] = []

    def model(self, scope: Scope) -> keras.Model:
        old = scope.model
        if id(old) in self.copies:
            return self.copies[id(old)][1]
        self.copies[id(old)] = old, None
        inputs = list(
            map(self._input, keras.tree.flatten(scope.declared), scope.inputs)
        )
        if isinstance(old, keras.Sequential):
            steps = {id(_original(step)): step for step in scope.steps}
            layers = [self._op(steps[id(layer)]) for layer in old.layers]
            new = keras.Sequential([*inputs, *layers], name=old.name)
        else:
            new = keras.Model(
                keras.tree.pack_sequence_as(scope.declared, inputs),
                self._call_steps(scope, inputs),
                name=old.name,
            )
        self.copies[id(old)] = old, new
        return new

    def _call_steps(self, scope: Scope, inputs: list[keras.KerasTensor]) -> Any:
        values = dict(zip(scope.inputs, inputs, strict=True))
        for step in scope.steps:
            args, kwargs = fill(step.arguments, map(values.get, refs(step.arguments)))
            made = keras.tree.flatten(self._op(step)(*args, **kwargs))
            outputs = step.outputs if isinstance(step, Node) else refs(step.result)
            values.update(zip(outputs, made, strict=True))
        return fill(scope.result, map(values.get, refs(scope.result)))

    def _input(self, declared: keras.Layer, tensor: int) -> keras.KerasTensor:
        shape = list(declared.batch_shape)
        units = self._structure.units.get(tensor)
        if units is not None and shape[units.axis] is not None:
            shape[units.axis] = int(self._keep[units.ids].sum())
        return keras.Input(
            batch_shape=shape,
            dtype=declared.output.dtype,
            sparse=declared.sparse,
            name=declared.name,
        )

    def _op(self, step: Node | Scope) -> Any:
        if isinstance(step, Scope):
            return self.model(step)
        old = step.op
        if id(old) not in self.copies:
            changes: dict[str, Any] = {
                field: int(self._keep[ids].sum())
                for field, ids in self._structure.facts[step].widths.items()
            }
            if id(old) in self._biased:
                changes.update(use_bias=True, bias_initializer="zeros")
            new = _copy(step, changes)
            self.copies[id(old)] = old, new
            if new is not old and isinstance(old, keras.Layer):
                self.layers.append((old, new))
        return self.copies[id(old)][1]

    def copy_weights(self, old: keras.Layer, new: keras.Layer) -> None:
        targets = new.weights[:-1] if id(old) in self._biased else new.weights
        for source, target in zip(old.weights, targets, strict=True):
            value = keras.ops.convert_to_numpy(source)
            target.assign(narrowed(self._structure, self._keep, source, value))
            target.trainable = source.trainable
        if isinstance(new, keras.layers.Normalization):
            new.finalize_state()


def _original(step: Node | Scope) -> Any:
    return step.model if isinstance(step, Scope) else step.op


def _copy(node: Node, changes: dict[str, Any]) -> Any:
    """A new, unbuilt layer like the node's, with some settings changed."""
    old = node.op
    # A Lambda's config would hold its function as code, without its globals.
    if isinstance(old, keras.layers.Lambda):
        return old
    try:
        return type(old).from_config({**_config(old), **changes})
    except (NotImplementedError, TypeError, ValueError) as error:
        if not getattr(old, "variables", None):
            return old
        raise ValueError(
            f"Cannot copy layer {node.path!r} ({type(old).__name__}) from its config. "
            f"Give it a `get_config` that its `from_config` accepts. ({error})"
        ) from error


def _config(op: Any) -> dict[str, Any]:
    config = op.get_config()
    if not type(op).__module__.startswith("keras."):
        return config
    for key in [key for key in config if key.endswith(_LIVE_SETTINGS)]:
        live = getattr(op, key, None)
        if isinstance(live, keras.initializers.Constant) and np.ndim(live.value):
            del config[key]  # It has the old shape, and the weights get copied.
        elif live is not None and not isinstance(live, keras.Layer):
            config[key] = live  # A user's own object need not be registered.
    return config
