"""Turns a Keras model into a `Network`, through Keras's public API alone."""

import graphlib
import heapq
from collections.abc import Sequence
from typing import Any

import keras

from unitprune.graph.examples import Examples
from unitprune.graph.network import Entry, Network, Node, Ref, Scope, fill, refs
from unitprune.graph.signature import graph_ends, has_graph

Shape = tuple[int, ...]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def trace(model: keras.Model, examples: Examples | None = None) -> Network:
    """Traces a model and leaves it untouched.

    Args:
        model: A built Sequential or Functional model.
        examples: They give the input sizes that the model leaves open.
    """
    declared = keras.tree.flatten(graph_ends(model)[0])
    if examples is None and any(None in x.shape[1:] for x in declared):
        raise ValueError(
            f"Model {model.name!r} leaves its input size open "
            f"({', '.join(str(x.shape) for x in declared)}). Pass `data=` with an "
            "example of the size that you will use."
        )
    inputs = declared if examples is None else examples.first(1).inputs
    return trace_at(model, [x.shape[1:] for x in inputs])


def trace_like(model: keras.Model, network: Network) -> Network:
    """Traces a model at the input sizes of another network."""
    return trace_at(model, [network.specs[t].shape[1:] for t in network.inputs])


def trace_at(model: keras.Model, shapes: Sequence[Shape]) -> Network:
    """Traces a model for examples of the given shapes, one for each input."""
    tracer = _Tracer()
    declared = keras.tree.flatten(graph_ends(model)[0])
    batch = next((x.shape[0] for x in declared if x.shape[0]), 1)
    inputs = [
        tracer.add(keras.KerasTensor((batch, *shape), x.dtype))
        for x, shape in zip(declared, shapes, strict=True)
    ]
    root = tracer.walk(model, (), inputs, ((), {}))
    return Network(root, _in_order(tracer.ranks), tuple(tracer.specs))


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


class _StandIn(keras.Operation):
    """Takes a layer's place in a clone, so that the layer itself is not called."""

    def compute_output_spec(self, inputs: Any, outputs: Any) -> Any:
        return outputs.made


class _Outputs:
    """Hides a stand-in's outputs from Keras, which would take them for inputs."""

    def __init__(self, made: Any) -> None:
        self.made = made


class _Tracer:
    def __init__(self) -> None:
        # Each node's place among its model's operations, after that model's own.
        self.ranks: dict[Node, tuple[int, ...]] = {}
        self._rank: list[int] = []
        self.specs: list[keras.KerasTensor] = []
        self._entries: dict[tuple[int, int], Entry] = {}

    def add(self, spec: keras.KerasTensor) -> Ref:
        self.specs.append(spec)
        return Ref(len(self.specs) - 1)

    def walk(
        self,
        model: keras.Model,
        path: tuple[str, ...],
        inputs: list[Ref],
        arguments: Arguments,
    ) -> Scope:
        """Records a model's operations. `clone_model` visits them in order."""
        declared, outputs = graph_ends(model)
        # A plain view: cloning would compile a compiled model's clone.
        view = keras.Model(declared, outputs, name="view")
        places = {id(op): place for place, op in enumerate(view.operations)}
        steps: list[Node | Scope] = []
        # Holds the clone's tensors too, so that their ids stay theirs.
        seen: dict[int, tuple[Ref, keras.KerasTensor]] = {}

        def symbol(ref: Ref) -> keras.KerasTensor | None:
            if self.specs[ref.tensor] is None:
                return None
            tensor = keras.KerasTensor((None,))
            seen[id(tensor)] = ref, tensor
            return tensor

        def to_refs(structure: Any) -> Any:
            return keras.tree.map_structure(
                lambda x: seen[id(x)][0] if id(x) in seen else x, structure
            )

        def visit(op: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._rank.append(places[id(op)])
            step, result = self._step(op, path, to_refs((args, kwargs)))
            self._rank.pop()
            steps.append(step)
            made = keras.tree.map_structure(symbol, result)
            read = [x for x in keras.tree.flatten((args, kwargs)) if id(x) in seen]
            return _StandIn(name=f"step_{len(steps)}")(read, _Outputs(made))

        starts = []
        for ref, x in zip(inputs, keras.tree.flatten(declared), strict=True):
            starts.append(keras.Input((), name=x.name))
            seen[id(starts[-1])] = ref, starts[-1]
        clone = keras.models.clone_model(
            view,
            input_tensors=keras.tree.pack_sequence_as(declared, starts),
            clone_function=lambda op: op,
            call_function=visit,
        )
        result = to_refs(clone.output)
        by_tensor = {
            id(op.output): op
            for op in view.operations
            if isinstance(op, keras.layers.InputLayer)
        }
        layers = keras.tree.map_structure(lambda x: by_tensor[id(x)], declared)
        return Scope(model, layers, refs(inputs), tuple(steps), result, arguments)

    def _step(
        self, op: Any, path: tuple[str, ...], arguments: Arguments
    ) -> tuple[Node | Scope, Any]:
        """Records one call. Returns it, and its outputs as `Ref`s."""
        if not self._can_enter(op, arguments):
            return self._node(op, path, arguments)
        inner = (*path, op.name)
        inputs = []
        declared = keras.tree.flatten(graph_ends(op)[0])
        for index, (tensor, x) in enumerate(
            zip(refs(arguments), declared, strict=True)
        ):
            entry = self._entries.setdefault((id(op), index), Entry(x.dtype, x.name))
            inputs.append(self._node(entry, inner, ((Ref(tensor),), {}))[1])
        scope = self.walk(op, inner, inputs, arguments)
        return scope, scope.result

    def _node(
        self, op: Any, path: tuple[str, ...], arguments: Arguments
    ) -> tuple[Node, Any]:
        args, kwargs = fill(arguments, (self.specs[t] for t in refs(arguments)))
        specs = op.compute_output_spec(*args, **kwargs)
        result = keras.tree.map_structure(self.add, specs)
        node = Node(op, path, arguments, refs(result))
        self.ranks[node] = tuple(self._rank)
        return node, result

    def _can_enter(self, op: Any, arguments: Arguments) -> bool:
        """Whether `op` is a nested model that is given just its declared inputs."""
        args = arguments[0]
        if not has_graph(op) or not args or refs(args[0]) != refs(arguments):
            return False
        declared = graph_ends(op)[0]
        if isinstance(args[0], dict) != isinstance(declared, dict):
            return False
        given = [len(self.specs[tensor].shape) for tensor in refs(arguments)]
        return given == [len(x.shape) for x in keras.tree.flatten(declared)]
