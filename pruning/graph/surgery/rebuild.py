"""Builds a narrower copy of a model from stock layers, scope by scope."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from unitprune import backend
from unitprune.backend import keras_internals, sublayers
from unitprune.backend.tensors import to_numpy
from unitprune.graph.execution import vocabularies
from unitprune.graph.execution.nodes import (
    Arguments,
    Node,
    Scope,
    Step,
    Whole,
    fill,
    refs,
)
from unitprune.graph.groups import blocks
from unitprune.graph.groups.structure import Keep, Structure
from unitprune.graph.surgery.edits import Edits
from unitprune.graph.surgery.rebuilt import Rebuilt
from unitprune.graph.surgery.splits import Factors, Split

_LIVE_SETTINGS = ("activation", "_initializer", "_regularizer", "_constraint")
_TRAINING_METHODS = ("train_step", "test_step", "compute_loss")


def rebuild(
    structure: Structure,
    edits: Edits | None = None,
    at_inference: bool = False,
    factors: Mapping[Node, Factors] | None = None,
) -> Rebuilt:
    """A copy with the edits, if any. It is not checked: see `shrink`.

    Args:
        structure: The model's structure.
        edits: What changes.
        at_inference: Whether calls that were fixed to `training=True` lose that.
        factors: The weights of the split products. By default, a plain SVD's.
    """
    _report_losses(structure)
    edits = edits or Edits(structure.keep_all())
    if factors is None:
        factors = {
            node: Split(structure, node).plain_factors(edits.keep, rank)
            for node, rank in edits.ranks.items()
        }
    builder = _Builder(structure, edits, at_inference)
    with backend.scope(structure.model):
        model = builder.model(structure.network.root)
    # Setting a model's flag sets its layers' too, so go from the outside in.
    for old, new in (*builder.copies.values(), *builder.firsts.values()):
        if isinstance(new, keras.Layer) and new.trainable != old.trainable:
            new.trainable = old.trainable
    variables = builder.copy_weights(factors)
    operations = {key: new for key, (_, new) in builder.copies.items()}
    return Rebuilt(structure, edits, model, operations, variables, factors)


def _report_losses(structure: Structure) -> None:
    model = structure.model
    own = [
        name
        for name in _TRAINING_METHODS
        if not sublayers.is_stock(getattr(type(model), name))
    ]
    if lost := [*structure.network.losses, *(f"has its own `{name}`" for name in own)]:
        warnings.warn(
            f"Model {model.name!r} {' and '.join(lost)}. The pruned model is a plain "
            "Functional one, which predicts alike but trains without that.",
            stacklevel=2,
        )


def narrowed(
    structure: Structure, keep: Keep, variable: keras.Variable, value: np.ndarray
) -> np.ndarray:
    """The part of a variable's value that belongs to the units in `keep`."""
    declared = structure.weights.get(id(variable))
    for axis, ids in enumerate(declared.axes if declared else ()):
        if ids is not None and not keep[ids].all():
            value = np.compress(keep[ids], value, axis)
    return value


def edited_calls(structure: Structure, edits: Edits, step: Any) -> list[Any]:
    """One `Node` or `Whole` on its own, with edited layers that are not yet built."""
    builder = _Builder(structure, edits)
    arguments = builder.arguments(step)
    return [
        dataclasses.replace(step, op=op, arguments=arguments)
        for op in builder.ops(step)
    ]


class _Builder:
    def __init__(
        self, structure: Structure, edits: Edits, at_inference: bool = False
    ) -> None:
        self._structure, self._keep = structure, edits.keep
        self._at_inference = at_inference
        self._live = edits.keep[structure.renamed].__getitem__
        self._biased = {
            id(n.layer): structure.linear(n).with_bias or {} for n in edits.added_biases
        }
        self._splits = {
            id((node.host or node).op): (node, rank)
            for node, rank in edits.ranks.items()
        }
        self._bypassed = blocks.bypasses(edits.dropped)
        self._used, self._unused = set[int](), set[int]()
        if edits.dropped:
            self._used = blocks.used_tensors(structure.network, self._bypassed)
            self._unused = blocks.used_tensors(structure.network, {}) - self._used
        # Each split layer with the first of its two. Its copy is the second.
        self.firsts: dict[int, tuple[keras.Layer, keras.Layer]] = {}
        # Each original with its copy: models come before what they hold.
        self.copies: dict[int, tuple[Any, Any]] = {}
        self._layers: list[tuple[keras.Layer, keras.Layer]] = []

    def model(self, scope: Scope) -> keras.Model:
        old = scope.model
        if id(old) in self.copies:
            return self.copies[id(old)][1]
        self.copies[id(old)] = old, None
        declared = zip(keras.tree.flatten(scope.declared), scope.inputs, strict=True)
        inputs = {
            tensor: self._input(layer, tensor, scope)
            for layer, tensor in declared
            if tensor not in self._unused
        }
        if isinstance(old, keras.Sequential) and scope.opened is None:
            steps = {id(_original(step)): step for step in scope.steps}
            layers = [op for layer in old.layers for op in self.ops(steps[id(layer)])]
            new = keras.Sequential([*inputs.values(), *layers], name=old.name)
        else:
            signature: Any = list(inputs.values())
            if len(inputs) == len(scope.inputs):
                signature = keras.tree.pack_sequence_as(scope.declared, signature)
            new = keras.Model(signature, self._call_steps(scope, inputs), name=old.name)
        self.copies[id(old)] = old, new
        return new

    def _call_steps(self, scope: Scope, inputs: Mapping[int, keras.KerasTensor]) -> Any:
        values = dict(inputs)
        for step in scope.steps:
            outputs = refs(step.result) if isinstance(step, Scope) else step.outputs
            if self._unused.intersection(outputs) and not self._used.intersection(
                outputs
            ):
                continue
            made = keras.tree.flatten(self._call(step, values))
            values.update(zip(outputs, made, strict=True))
        return fill(scope.result, map(values.get, refs(scope.result)))

    def _call(self, step: Step, values: Mapping[int, keras.KerasTensor]) -> Any:
        if isinstance(step, Node) and step in self._bypassed:
            return values[self._bypassed[step]]
        arguments = self.arguments(step)
        args, kwargs = fill(arguments, map(values.get, refs(arguments)))
        if isinstance(step, Scope):
            given = zip(step.inputs, map(values.get, refs(arguments)), strict=True)
            inputs = {tensor: x for tensor, x in given if tensor not in self._unused}
            if self._must_inline(step):
                return self._call_steps(step, inputs)
            if len(inputs) < len(step.inputs):  # A dropped block was all that read one.
                args = (list(inputs.values()),)
                kwargs = {key: x for key, x in kwargs.items() if key == "training"}
        *firsts, last = self.ops(step)
        for first in firsts:
            args, kwargs = fill(arguments, [first(*args, **kwargs)])
        return last(*args, **kwargs)

    def _must_inline(self, scope: Scope) -> bool:
        """Whether a nested model shares a layer with a subclass around it.

        Keras cannot load a Functional model that does, as GPT-2's embedding would.
        """
        network = self._structure.network
        if (
            sublayers.is_stock(type(network.model))
            or scope.arguments[1].get("training") is not None
        ):
            return False
        inside = {
            id(layer) for _, layer in sublayers.walk(scope.model) if layer.weights
        }
        outer = (step for step in network.root.steps if isinstance(step, Node))
        return scope in network.root.steps and any(
            id(node.op) in inside for node in outer
        )

    def arguments(self, step: Step) -> Arguments:
        rewrite = (
            self._structure.facts[step].rewrite if isinstance(step, Node) else None
        )
        args, kwargs = rewrite(self._live) if rewrite else step.arguments
        if self._at_inference and kwargs.get("training"):
            kwargs = {**kwargs, "training": False}
        return args, kwargs

    def _input(
        self, declared: keras.Layer, tensor: int, scope: Scope
    ) -> keras.KerasTensor:
        shape = list(declared.batch_shape)
        if scope.opened is not None:
            is_stateful = bool(sublayers.states(scope.model))
            batch = self._structure.network.specs[tensor].shape[0]
            shape[0] = batch if is_stateful else None
        units = self._structure.units.get(tensor)
        if units is not None and shape[units.axis] is not None:
            shape[units.axis] = int(self._keep[units.ids].sum())
        return keras.Input(
            batch_shape=shape,
            dtype=declared.output.dtype,
            sparse=declared.sparse,
            ragged=declared.ragged,
            optional=declared.optional,
            name=declared.name,
        )

    def ops(self, step: Step) -> list[Any]:
        """The new layer or operation of a step, or the two layers of a split."""
        new, first = self.op(step), self.firsts.get(id(_original(step)))
        return [first[1], new] if first else [new]

    def op(self, step: Step) -> Any:
        if isinstance(step, Scope):
            return self.model(step)
        old = step.op
        if id(old) in self.copies:
            return self.copies[id(old)][1]
        self.copies[id(old)] = old, None
        if isinstance(step, Whole) and isinstance(old, keras.layers.TimeDistributed):
            inner = self.op(step.steps[1])
            new = keras.layers.TimeDistributed(
                inner, name=old.name, dtype=old.dtype_policy
            )
        else:
            nodes = step.steps if isinstance(step, Whole) else [step]
            facts = [
                self._structure.facts[node] for node in nodes if isinstance(node, Node)
            ]
            changes = {
                k: value(self._live) for x in facts for k, value in x.settings.items()
            }
            changes.update(self._biased.get(id(old), {}))
            if id(old) in self._splits:
                changes = self._add_first_layer(old, changes)
            new = _copy(old, changes)
            if new is not old and isinstance(old, keras.Layer):
                self._layers.append((old, new))
        self.copies[id(old)] = old, new
        return new

    def _add_first_layer(
        self, old: keras.Layer, changes: dict[str, Any]
    ) -> dict[str, Any]:
        """Makes a split's first layer. Returns the changes that make its second."""
        node, rank = self._splits[id(old)]
        config = {**old.get_config(), **changes}
        first, second = Split(self._structure, node).settings(config, rank)
        layer = _copy(old, {**changes, **first})
        taken = {each.op.name for each in self._structure.network.nodes}
        names = (f"{old.name}_rank{number or ''}" for number in itertools.count())
        layer.name = next(name for name in names if name not in taken)
        self.firsts[id(old)] = old, layer
        return {**changes, **second}

    def _fill_split(self, old: keras.Layer, factors: Mapping[Node, Factors]) -> None:
        node, _ = self._splits[id(old)]
        layers = self.firsts[id(old)][1], self.copies[id(old)][1]
        kernels = Split(self._structure, node).kernels(factors[node], self._keep)
        for layer, kernel in zip(layers, kernels, strict=True):
            layer.kernel.assign(kernel.reshape(layer.kernel.shape))
            layer.kernel.trainable = old.kernel.trainable

    def copy_weights(
        self, factors: Mapping[Node, Factors]
    ) -> dict[int, keras.Variable]:
        """Fills the copies' weights, and ties those whose originals are one.

        Returns:
            The new variable for each old one, by that one's `id`.
        """
        made: dict[int, keras.Variable] = {}
        for old, new in self._layers:
            _enable_lora(old, new)
            if is_split := id(old) in self._splits:
                self._fill_split(old, factors)
            for source, target in self._pairs(old, new):
                if is_split and source is old.kernel:
                    continue
                value = to_numpy(source.value)
                value = narrowed(self._structure, self._keep, source, value)
                if value.shape != tuple(target.shape):
                    raise ValueError(
                        f"The narrow copy of {old.name!r} wants {source.name!r} in "
                        f"shape {tuple(target.shape)}, but its rule gives "
                        f"{value.shape}. The rule must declare every weight and width "
                        "that has units."
                    )
                target.assign(value)
                target.trainable = source.trainable
                if (first := made.setdefault(id(source), target)) is not target:
                    keras_internals.replace_variable(new, target, first)
            for source, target in zip(*map(sublayers.states, (old, new)), strict=True):
                target.assign(source)
            for _, each in sublayers.walk(new):
                if isinstance(each, keras.layers.Normalization) and each.built:
                    each.finalize_state()
            # These are the states of random generators, and of metrics.
            others = (_non_weights(layer) for layer in (old, new))
            made.update((id(a), b) for a, b in zip(*others, strict=False))
        return made

    def _pairs(self, old: keras.Layer, new: keras.Layer) -> Iterator[tuple[Any, Any]]:
        targets = new.weights
        if self._biased.get(id(old)):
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
        return zip(old.weights, targets, strict=True)


def _enable_lora(old: keras.Layer, new: keras.Layer) -> None:
    """Gives a copy the LoRA that an attention layer's config leaves out."""
    copies = dict(sublayers.walk(new))
    for path, layer in sublayers.walk(old):
        copy = copies.get(path)
        if copy is not None and getattr(layer, "lora_enabled", False):
            if not copy.lora_enabled:
                copy.enable_lora(layer.lora_rank, a_initializer="zeros")
            copy.lora_alpha = layer.lora_alpha  # Keras 3.15's `build` resets it.


def _non_weights(layer: keras.Layer) -> list[keras.Variable]:
    weights = set(map(id, layer.weights))
    return [variable for variable in layer.variables if id(variable) not in weights]


def _original(step: Step) -> Any:
    return step.model if isinstance(step, Scope) else step.op


def _copy(old: Any, changes: dict[str, Any]) -> Any:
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
            f"({str(error).strip().splitlines()[0]})"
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
