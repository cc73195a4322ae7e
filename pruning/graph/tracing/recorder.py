"""Records a model's calls, through nested models and opened layers."""

import graphlib
import heapq
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from unitprune.backend import sublayers
from unitprune.graph.execution import fixed_batch, vocabularies
from unitprune.graph.execution.network import Network
from unitprune.graph.execution.nodes import (
    Arguments,
    Entry,
    Node,
    Piece,
    Ref,
    Scope,
    Step,
    Whole,
    fill,
    refs,
)
from unitprune.graph.tracing import calls, decomposition, subclasses
from unitprune.graph.tracing.subclasses import CannotOpen, Opened
from unitprune.inputs.signature import graph_ends, has_graph

Shape = tuple[int, ...]
Path = tuple[str, ...]


def refusal(model: keras.Model, reason: Any) -> ValueError:
    """The error for a model whose `call` cannot be followed."""
    return ValueError(
        f"Cannot follow model {model.name!r}: it {reason}. Write its `call` with "
        "layers and `keras.ops` alone, and move the rest into a layer of its own, "
        "which is then left as it is."
    )


def _in_order(ranks: dict[Node, tuple[int, ...]]) -> tuple[Node, ...]:
    """The nodes in the order of `model.layers`, as far as that order can run."""
    nodes = list(ranks)
    makers = {t: index for index, node in enumerate(nodes) for t in node.outputs}
    sorter = graphlib.TopologicalSorter(
        {i: [makers[t] for t in n.inputs if t in makers] for i, n in enumerate(nodes)}
    )
    sorter.prepare()
    ready: list[tuple[tuple[int, ...], int]] = []
    ordered = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, (ranks[nodes[index]], index))
        _, index = heapq.heappop(ready)
        ordered.append(nodes[index])
        sorter.done(index)
    return tuple(ordered)


class Recorder:
    """Records a model's calls.

    Args:
        closed: The classes of composite layers that stay whole, each with the reason.
        texts: Some examples for the layers that split text.
    """

    def __init__(self, closed: dict[type, str], texts: np.ndarray) -> None:
        self._closed, self._texts = closed, texts
        self._fixed_batch: int | None = None
        # The tensors that may be None when the model is called.
        self._optional: set[int] = set()
        # Each node's place among its model's operations, after that model's own.
        self._ranks: dict[Node, tuple[int, ...]] = {}
        self._rank: list[int] = []
        self._specs: list[keras.KerasTensor] = []
        # Each tensor's shape with the sizes that the model leaves open, if any matter.
        self._open_specs: list[keras.KerasTensor] | None = None
        self._made: dict[Any, Any] = {}
        self._reasons: dict[int, str] = {}

    def network(
        self, model: keras.Model, declared: Any, shapes: Sequence[Shape]
    ) -> Network:
        """The network of a model, for its declared inputs at these example shapes."""
        flat = keras.tree.flatten(declared)
        layers = [layer for _, layer in sublayers.walk(model)]
        is_open = any(None in x.shape[1:] for x in flat) or any(
            map(vocabularies.has_open_length, layers)
        )
        if is_open and any(map(subclasses.is_composite, layers)):
            self._open_specs = []
        sizes = (x.shape[0] for x in flat if x.shape[0])
        self._fixed_batch = next(sizes, None) or fixed_batch.of_states(model)
        batch = self._fixed_batch or 1
        inputs = [
            self._add(keras.KerasTensor((batch, *shape), x.dtype), x)
            for x, shape in zip(flat, shapes, strict=True)
        ]
        opened = None
        arguments: Arguments = (keras.tree.pack_sequence_as(declared, inputs),), {}
        if not has_graph(model):
            try:
                opened = subclasses.open_call(model, arguments, declared, is_root=True)
            except CannotOpen as error:
                raise refusal(model, error) from None
        root = self._walk(model, (), inputs, ((), {}), opened, arguments)
        losses = opened.losses if opened else ()
        nodes, specs = _in_order(self._ranks), tuple(self._specs)
        return Network(
            root,
            nodes,
            specs,
            self._reasons,
            self._closed,
            losses,
            self._fixed_batch,
            self._texts,
        )

    def _add(self, spec: keras.KerasTensor, open_spec: keras.KerasTensor) -> Ref:
        self._specs.append(spec)
        if self._open_specs is not None:
            self._open_specs.append(open_spec)
        return Ref(len(self._specs) - 1)

    def _once(self, key: Any, make: Any) -> Any:
        """One object for all calls of a shared layer."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _walk(
        self,
        model: Any,
        path: Path,
        inputs: list[Ref],
        arguments: Arguments,
        opened: Opened | None,
        own_arguments: Arguments,
    ) -> Scope:
        """Records the calls of a model, or of the graph that a layer was opened to."""
        # A plain view: cloning would compile a compiled model's clone.
        view = opened.view if opened else keras.Model(*graph_ends(model), name="view")
        places = {id(op): place for place, op in enumerate(view.operations)}
        steps: list[Step] = []

        def visit(op: Any, given: Arguments) -> Any:
            self._rank.append(places[id(op)])
            if opened:
                op, given = opened.generalized(len(steps), op, given)
            step, result = self._step(op, path, given)
            self._rank.pop()
            steps.append(step)
            return keras.tree.map_structure(
                lambda ref: None if self._specs[ref.tensor] is None else ref, result
            )

        input_layers = (
            op for op in view.operations if isinstance(op, keras.layers.InputLayer)
        )
        by_tensor = {id(op.output): op for op in input_layers}
        layers = keras.tree.map_structure(lambda x: by_tensor[id(x)], view.input)
        self._optional.update(
            ref.tensor
            for ref, layer in zip(inputs, keras.tree.flatten(layers), strict=True)
            if layer.optional
        )
        result = calls.visit(view, inputs, visit)
        original = own_arguments if opened else None
        return Scope(
            model, layers, refs(inputs), tuple(steps), result, arguments, original
        )

    def _step(self, op: Any, path: Path, arguments: Arguments) -> tuple[Step, Any]:
        """Records one call. Returns it, and its outputs as `Ref`s."""
        if not isinstance(op, keras.Layer):
            return self._node(op, path, arguments)
        if self._can_enter(op, arguments):
            return self._enter(op, path, arguments, None)
        if opened := self._open(op, arguments):
            return self._enter(op, path, arguments, opened)
        if halves := decomposition.halves(op):
            first, second = (self._piece(kind, op) for kind in halves)
            front, made = self._node(first, path, arguments)
            inner, *scores = keras.tree.flatten(made)
            back, result = self._node(second, path, ((inner,), {}))
            result = (result, *scores) if scores else result
            return Whole(op, arguments, refs(result), (front, back)), result
        if sublayers.stock_class(op) is keras.layers.TimeDistributed:
            return self._time_distributed(op, path, arguments)
        return self._node(op, path, arguments, self._states(op, path, arguments))

    def _states(self, op: Any, path: Path, arguments: Arguments) -> tuple[int, ...]:
        """Records the states of each direction of a recurrent layer."""
        directions = decomposition.directions(op)
        if not directions:
            return ()
        x = Ref(refs(arguments)[0])
        initial = decomposition.initial_states(arguments)
        each = len(initial) // len(directions)
        found = []
        for number, layer in enumerate(directions):
            piece = self._piece(decomposition.States, layer)
            given = x, *initial[number * each : (number + 1) * each]
            found.append(self._node(piece, (*path, op.name), (given, {}))[1])
        return refs(found)

    def _piece(self, kind: type[Piece], layer: keras.Layer) -> Piece:
        return self._once((id(layer), kind), lambda: kind(layer))

    def _time_distributed(
        self, op: Any, path: Path, arguments: Arguments
    ) -> tuple[Step, Any]:
        x = Ref(refs(arguments)[0])
        fold = self._piece(decomposition.Fold, op)
        unfold = self._piece(decomposition.Unfold, op)
        before, folded = self._node(fold, path, ((x,), {}))
        inner, made = self._step(op.layer, (*path, op.name), ((folded,), {}))
        after, result = self._node(unfold, path, ((made, x), {}))
        return Whole(op, arguments, refs(result), (before, inner, after)), result

    def _enter(
        self, op: Any, path: Path, arguments: Arguments, opened: Opened | None
    ) -> tuple[Scope, Any]:
        inner, inputs = (*path, op.name), []
        declared = (
            opened.view.inputs if opened else keras.tree.flatten(graph_ends(op)[0])
        )
        for tensor, x in zip(refs(arguments), declared, strict=True):
            entry = self._once(id(x), lambda x=x: Entry(x.dtype, x.name))
            inputs.append(self._node(entry, inner, ((Ref(tensor),), {}))[1])
        call = arguments
        if opened:  # Its graph takes just the tensors.
            tensors = list(map(Ref, refs(arguments)))
            mode = {
                k: x
                for k, x in arguments[1].items()
                if k == "training" and x is not None
            }
            call = (keras.tree.pack_sequence_as(opened.view.input, tensors),), mode
        scope = self._walk(op, inner, inputs, call, opened, arguments)
        return scope, scope.result

    def _open(self, op: keras.Layer, arguments: Arguments) -> Opened | None:
        """A composite layer's graph, unless it has a rule or must stay whole."""
        if not subclasses.is_composite(op) or type(op) in subclasses.LEAF_CLASSES:
            return None
        specs = [
            keras.KerasTensor(
                (None, *x.shape[1:]),
                op.compute_dtype if op.autocast and "float" in x.dtype else x.dtype,
                name=f"{op.name}_input_{index}",
            )
            for index, x in enumerate(
                map((self._open_specs or self._specs).__getitem__, refs(arguments))
            )
        ]
        form = repr(fill(arguments, (x.shape for x in specs)))
        try:
            if type(op) in self._closed:
                raise CannotOpen(self._closed[type(op)])
            if self._optional.intersection(refs(arguments)):
                raise CannotOpen("takes an optional input")
            if self._once((id(op), "form"), lambda: form) != form:
                raise CannotOpen("is called again with other shapes or settings")
            declared = specs[0] if len(specs) == 1 else specs
            opened = self._once(
                id(op), lambda: subclasses.open_call(op, arguments, declared)
            )
            if opened.losses:
                raise CannotOpen(" and ".join(opened.losses))
        except CannotOpen as error:
            self._reasons[id(op)] = str(error)
            return None
        return opened

    def _node(
        self,
        op: Any,
        path: Path,
        arguments: Arguments,
        hidden_states: tuple[int, ...] = (),
    ) -> tuple[Node, Any]:
        def outputs(known: list[keras.KerasTensor]) -> Any:
            args, kwargs = fill(arguments, (known[t] for t in refs(arguments)))
            return op.compute_output_spec(*args, **kwargs)

        specs = outputs(self._specs)
        open_specs = specs if self._open_specs is None else outputs(self._open_specs)
        if isinstance(op, keras.layers.TextVectorization):
            x = self._specs[refs(arguments)[0]]
            specs = vocabularies.true_spec(op, x, self._texts)
            open_specs = open_specs if vocabularies.has_open_length(op) else specs
        result = keras.tree.map_structure(self._add, specs, open_specs)
        rows = self._fixed_rows(op, arguments, refs(result))
        node = Node(op, path, arguments, refs(result), hidden_states, fixed_rows=rows)
        self._ranks[node] = tuple(self._rank)
        return node, result

    def _fixed_rows(
        self, op: Any, arguments: Arguments, outputs: Sequence[int]
    ) -> tuple[int, ...]:
        """The lengths of a call's inputs, if it must run a batch at a time."""
        if not self._fixed_batch or isinstance(op, Entry | Piece):
            return ()
        if not fixed_batch.may_depend_on_it(op, keras.tree.flatten(arguments)):
            return ()
        read, made = ([self._specs[t] for t in x] for x in (refs(arguments), outputs))
        return fixed_batch.input_rows(op, read, made, self._fixed_batch)

    def _can_enter(self, op: Any, arguments: Arguments) -> bool:
        """Whether `op` is a nested model that is given just its declared inputs."""
        args = arguments[0]
        if not has_graph(op) or not args or refs(args[0]) != refs(arguments):
            return False
        declared = graph_ends(op)[0]
        if isinstance(args[0], dict) != isinstance(declared, dict):
            return False
        given = [len(self._specs[tensor].shape) for tensor in refs(arguments)]
        return given == [len(x.shape) for x in keras.tree.flatten(declared)]
