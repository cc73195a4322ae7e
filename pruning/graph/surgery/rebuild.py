"""Builds an edited copy of a model from stock layers, scope by scope."""

import dataclasses
import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import keras

from unitprune import backend
from unitprune.backend import keras_internals, sublayers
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
from unitprune.graph.groups.structure import Structure
from unitprune.graph.surgery import copying
from unitprune.graph.surgery.edits import Edits
from unitprune.graph.surgery.rebuilt import Rebuilt
from unitprune.graph.surgery.splits import Factors, Split

_HALF_PRECISION = ("float16", "bfloat16")
_TRAINING_METHODS = ("train_step", "test_step", "compute_loss")


def rebuild(
    structure: Structure,
    edits: Edits | None = None,
    at_inference: bool = False,
    factors: Mapping[Node, Factors] | None = None,
    in_float32: bool = False,
) -> Rebuilt:
    """A copy with the edits, if any. It is not checked: see `shrink`.

    Args:
        structure: The model's structure.
        edits: What changes.
        at_inference: Whether calls that were fixed to `training=True` lose that.
        factors: The weights of the split products. By default, a plain SVD's.
        in_float32: Whether layers that compute in 16 bits get float32.
    """
    _warn_of_lost_training_code(structure)
    edits = edits or Edits(structure.keep_all())
    if factors is None:
        factors = {
            node: Split(structure, node).plain_factors(edits.keep, rank)
            for node, rank in edits.ranks.items()
        }
    builder = _Builder(structure, edits, at_inference, in_float32)
    with backend.scope(structure.model):
        model = builder.model(structure.network.root)
    # Setting a model's flag sets its layers' too, so go from the outside in.
    for old, new in (*builder.copies.values(), *builder.first_layers.values()):
        if isinstance(new, keras.Layer) and new.trainable != old.trainable:
            new.trainable = old.trainable
    variables = builder.copy_weights(factors)
    operations = {key: new for key, (_, new) in builder.copies.items()}
    return Rebuilt(structure, edits, model, operations, variables, factors)


def shape_only(structure: Structure, edits: Edits) -> Structure:
    """An edited copy to time or to weigh, whose splits have random weights."""
    factors = {
        node: Split(structure, node).random_factors(rank)
        for node, rank in edits.ranks.items()
    }
    return rebuild(structure, edits, factors=factors).structure


def _warn_of_lost_training_code(structure: Structure) -> None:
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


def edited_calls(structure: Structure, edits: Edits, step: Any) -> list[Any]:
    """One `Node` or `Whole` on its own, with edited layers that are not yet built."""
    builder = _Builder(structure, edits)
    arguments = builder.arguments(step)
    return [
        dataclasses.replace(step, op=op, arguments=arguments)
        for op in builder.ops(step)
    ]


class _Builder:
    """Calls a copy of each step on symbolic tensors. Its arguments are `rebuild`'s."""

    def __init__(
        self,
        structure: Structure,
        edits: Edits,
        at_inference: bool = False,
        in_float32: bool = False,
    ) -> None:
        self._structure, self._keep = structure, edits.keep
        self._at_inference = at_inference
        self._widened_dtypes = _HALF_PRECISION if in_float32 else ()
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
        self.first_layers: dict[int, tuple[keras.Layer, keras.Layer]] = {}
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
            is_dropped = self._unused & set(outputs) and not self._used & set(outputs)
            if is_dropped:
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
        dtype = declared.output.dtype
        # The model's own inputs keep the dtype that its callers pass.
        is_nested = scope is not self._structure.network.root
        is_widened = is_nested and dtype in self._widened_dtypes
        return keras.Input(
            batch_shape=shape,
            dtype="float32" if is_widened else dtype,
            sparse=declared.sparse,
            ragged=declared.ragged,
            optional=declared.optional,
            name=declared.name,
        )

    def ops(self, step: Step) -> list[Any]:
        """The new layer or operation of a step, or the two layers of a split."""
        new, first = self.op(step), self.first_layers.get(id(_original(step)))
        return [first[1], new] if first else [new]

    def op(self, step: Step) -> Any:
        if isinstance(step, Scope):
            return self.model(step)
        old = step.op
        if id(old) in self.copies:
            return self.copies[id(old)][1]
        self.copies[id(old)] = old, None
        changes = self._dtype_changes(old)
        if isinstance(step, Whole) and isinstance(old, keras.layers.TimeDistributed):
            dtype = changes.get("dtype", old.dtype_policy)
            inner = self.op(step.steps[1])
            new = keras.layers.TimeDistributed(inner, name=old.name, dtype=dtype)
        else:
            changes.update(self._width_changes(step))
            changes.update(self._biased.get(id(old), {}))
            if id(old) in self._splits:
                changes = self._add_first_layer(old, changes)
            new = copying.copy_op(old, changes)
            if new is not old and isinstance(old, keras.Layer):
                self._layers.append((old, new))
        self.copies[id(old)] = old, new
        return new

    def _dtype_changes(self, old: Any) -> dict[str, Any]:
        is_widened = getattr(old, "compute_dtype", None) in self._widened_dtypes
        return {"dtype": "float32"} if is_widened else {}

    def _width_changes(self, step: Node | Whole) -> dict[str, Any]:
        """The settings that the rules of a step's nodes give for the kept units."""
        nodes = step.steps if isinstance(step, Whole) else [step]
        return {
            name: setting(self._live)
            for node in nodes
            if isinstance(node, Node)
            for name, setting in self._structure.facts[node].settings.items()
        }

    def _add_first_layer(
        self, old: keras.Layer, changes: dict[str, Any]
    ) -> dict[str, Any]:
        """Makes a split's first layer. Returns the changes that make its second."""
        node, rank = self._splits[id(old)]
        config = {**old.get_config(), **changes}
        first, second = Split(self._structure, node).settings(config, rank)
        layer = copying.copy_op(old, {**changes, **first})
        taken = {each.op.name for each in self._structure.network.nodes}
        names = (f"{old.name}_rank{number or ''}" for number in itertools.count())
        layer.name = next(name for name in names if name not in taken)
        self.first_layers[id(old)] = old, layer
        return {**changes, **second}

    def copy_weights(
        self, factors: Mapping[Node, Factors]
    ) -> dict[int, keras.Variable]:
        """Fills the copies' weights, and ties those whose originals are one.

        Returns:
            The new variable for each old one, by that one's `id`.
        """
        made: dict[int, keras.Variable] = {}
        for old, new in self._layers:
            pairs = copying.paired_weights(old, new, bool(self._biased.get(id(old))))
            if id(old) in self._splits:
                self._fill_split(old, factors)
                pairs = [pair for pair in pairs if pair[0] is not old.kernel]
            for source, target in pairs:
                copying.copy_variable(self._structure, self._keep, old, source, target)
                if (first := made.setdefault(id(source), target)) is not target:
                    keras_internals.replace_variable(new, target, first)
            copying.copy_state(old, new)
            made.update((id(a), b) for a, b in copying.paired_non_weights(old, new))
        return made

    def _fill_split(self, old: keras.Layer, factors: Mapping[Node, Factors]) -> None:
        node, _ = self._splits[id(old)]
        layers = self.first_layers[id(old)][1], self.copies[id(old)][1]
        kernels = Split(self._structure, node).kernels(factors[node], self._keep)
        for layer, kernel in zip(layers, kernels, strict=True):
            layer.kernel.assign(kernel.reshape(layer.kernel.shape))
            layer.kernel.trainable = old.kernel.trainable


def _original(step: Step) -> Any:
    return step.model if isinstance(step, Scope) else step.op
