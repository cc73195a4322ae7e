"""A model as a flat list of operations, and the executor that runs them."""

import collections
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import keras

from unitprune import checks
from unitprune.graph.backend import Tensor

# The limits for one chunk of examples: on its largest tensor, and on all of them
# together where gradients need them all.
_TENSOR_BYTES = 48 * 2**20
_TAPE_BYTES = 384 * 2**20
_LARGEST_CHUNK = 512


@dataclasses.dataclass(frozen=True)
class Ref:
    """Stands for one of the network's tensors among a call's arguments."""

    tensor: int


def refs(structure: Any) -> tuple[int, ...]:
    """The tensors that a nested structure refers to, in order."""
    return tuple(x.tensor for x in keras.tree.flatten(structure) if isinstance(x, Ref))


def fill(structure: Any, values: Iterable[Tensor]) -> Any:
    """Replaces the references in a nested structure with `values`, in order."""
    stream = iter(values)
    return keras.tree.map_structure(
        lambda x: next(stream) if isinstance(x, Ref) else x, structure
    )


class Entry(keras.Operation):
    """Hands a tensor to one input of a nested model, cast as Keras would."""

    def __init__(self, dtype: str, name: str) -> None:
        super().__init__(name=name)
        self.dtype = dtype

    def call(self, x: Tensor) -> Tensor:
        same = keras.backend.standardize_dtype(x.dtype) == self.dtype
        return x if same else keras.ops.cast(x, self.dtype)

    def compute_output_spec(self, x: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(x.shape, self.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One call of a layer or of a `keras.ops` operation.

    Attributes:
        op: The layer or operation. A shared layer has several nodes.
        scope: Names of the nested models that it came from, outermost first.
        arguments: The call's `(args, kwargs)`, with a `Ref` for each tensor.
        outputs: The tensors that it makes.
    """

    op: Any
    scope: tuple[str, ...]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    outputs: tuple[int, ...]

    @functools.cached_property
    def inputs(self) -> tuple[int, ...]:
        """The tensors that it reads."""
        return refs(self.arguments)

    @property
    def path(self) -> str:
        """Its name, after those of the models around it: `outer/inner`."""
        return "/".join((*self.scope, self.op.name))

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Runs the call in inference mode."""
        args, kwargs = fill(self.arguments, inputs)
        if isinstance(self.op, keras.Layer):
            positional = len(args) > 1 and "training" in (
                inspect.signature(self.op.call).bind_partial(*args).arguments
            )
            if not positional:
                kwargs = {**kwargs, "training": False}
        return keras.tree.flatten(self.op(*args, **kwargs))


@dataclasses.dataclass(frozen=True, eq=False)
class Scope:
    """One call of a Functional or Sequential model, kept so as to rebuild it.

    Attributes:
        model: The model.
        declared: Its input layers, in the structure of its inputs.
        inputs: The network's tensors for those inputs.
        steps: Its operations and nested models, in order.
        result: Its outputs in their structure, as `Ref`s.
        arguments: How the model around it calls it, as in `Node`.
    """

    model: keras.Model
    declared: Any
    inputs: tuple[int, ...]
    steps: tuple["Node | Scope", ...]
    result: Any
    arguments: tuple[tuple[Any, ...], dict[str, Any]]


Call = Callable[[Node, list[Tensor]], list[Tensor]]


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """A traced model.

    Attributes:
        root: The model itself, with its nesting.
        nodes: Every operation, nested ones included, in an order that can run.
        specs: Shape and dtype of each tensor, for `batch_size` examples.
    """

    root: Scope
    nodes: tuple[Node, ...]
    specs: tuple[keras.KerasTensor, ...]

    @property
    def model(self) -> keras.Model:
        """The model that was traced."""
        return self.root.model

    @property
    def inputs(self) -> tuple[int, ...]:
        """The tensors of the model's inputs."""
        return self.root.inputs

    @property
    def outputs(self) -> tuple[int, ...]:
        """The tensors of the model's outputs."""
        return refs(self.root.result)

    @property
    def batch_size(self) -> int:
        """The batch size in `specs`: 1, unless the model fixes another."""
        return self.specs[self.inputs[0]].shape[0]

    @functools.cached_property
    def makers(self) -> dict[int, Node]:
        """The node that makes each tensor."""
        return {tensor: node for node in self.nodes for tensor in node.outputs}

    @functools.cached_property
    def readers(self) -> dict[int, list[Node]]:
        """The nodes that read each tensor, once for each time that they do."""
        found: dict[int, list[Node]] = {t: [] for t in range(len(self.specs))}
        for node in self.nodes:
            for tensor in node.inputs:
                found[tensor].append(node)
        return found

    @functools.cached_property
    def _calls(self) -> collections.Counter[int]:
        return collections.Counter(id(node.op) for node in self.nodes)

    def is_shared(self, node: Node) -> bool:
        """Whether the node's layer is called more than once."""
        return self._calls[id(node.op)] > 1

    @functools.cached_property
    def _named(self) -> dict[str, list[Node]]:
        """One node of each layer that a name, or the tail of a path, could mean."""
        found: dict[str, dict[int, Node]] = {}
        for node in self.nodes:
            if isinstance(node.op, keras.Layer):
                parts = node.path.split("/")
                for start in range(len(parts)):
                    tail = "/".join(parts[start:])
                    found.setdefault(tail, {}).setdefault(id(node.op), node)
        named = {tail: list(nodes.values()) for tail, nodes in found.items()}
        # A whole path is never ambiguous: it is the only name that its layer has.
        for tail, nodes in named.items():
            named[tail] = [node for node in nodes if node.path == tail] or nodes
        return named

    def name(self, node: Node) -> str:
        """The layer's own name, or its path where nesting makes that ambiguous."""
        meant = self._named.get(node.op.name, [])
        unique = len(meant) == 1 and meant[0].op is node.op
        return node.op.name if unique else node.path

    def find(self, name: str) -> Node:
        """The first call of the layer with this name or path."""
        found = self._named.get(name, []) if isinstance(name, str) else []
        if not found:
            layers = (n for n in self.nodes if isinstance(n.op, keras.Layer))
            ranked = sorted(layers, key=lambda node: not hasattr(node.op, "kernel"))
            raise ValueError(checks.unknown("layer", name, map(self.name, ranked)))
        if len(found) > 1:
            raise ValueError(
                f"Several layers are named {name!r}. Name one of them by its path: "
                f"{checks.listing(node.path for node in found)}."
            )
        return found[0]

    def only_reader(self, node: Node) -> Node | None:
        """The one node that uses a node's output, if nothing else does."""
        tensor = node.outputs[0]
        readers = self.readers[tensor]
        return readers[0] if len(readers) == 1 and tensor not in self.outputs else None

    def needed(self, given: Collection[int], wanted: Iterable[int]) -> list[Node]:
        """The nodes that must run to get from the `given` tensors to the `wanted`."""
        missing = set(wanted)
        found = []
        for node in reversed(self.nodes):
            if any(t in missing and t not in given for t in node.outputs):
                found.append(node)
                missing.update(node.inputs)
        return found[::-1]

    def downstream(self, starts: Collection[Node]) -> set[Node]:
        """The `starts` and every node that depends on one of them."""
        found = set(starts)
        for node in self.nodes:
            if any(self.makers.get(tensor) in found for tensor in node.inputs):
                found.add(node)
        return found

    def twins(self, copy: "Network") -> dict[Node, Node]:
        """Pairs each node with that of a copy, by walking back from the outputs."""
        tensors = dict(zip(self.outputs, copy.outputs, strict=True))
        matched = {}
        for node in reversed(self.nodes):
            known = next((tensors[t] for t in node.outputs if t in tensors), None)
            if known is not None:
                matched[node] = copy.makers[known]
                tensors.update(zip(node.inputs, matched[node].inputs, strict=False))
        return matched

    def feed(self, inputs: Sequence[Tensor]) -> dict[int, Tensor]:
        """The starting values for a run on the model's flat `inputs`."""
        return {
            tensor: keras.ops.convert_to_tensor(x, self.specs[tensor].dtype)
            for tensor, x in zip(self.inputs, inputs, strict=True)
        }

    def run(
        self,
        given: Mapping[int, Tensor],
        wanted: Sequence[int],
        call: Call = Node.__call__,
    ) -> list[Tensor]:
        """Computes any tensors from any others, in inference mode.

        Args:
            given: Known values: `feed(inputs)`, or tensors cached earlier.
            wanted: The tensors to return. Only what they need is run.
            call: Runs one node. Pass another to alter what goes in or out.
        """
        values, nodes = dict(given), self.needed(given, wanted)
        uses = collections.Counter(
            [*wanted, *(t for node in nodes for t in node.inputs)]
        )
        for node in nodes:
            results = call(node, [values[tensor] for tensor in node.inputs])
            for tensor, result in zip(node.outputs, results, strict=True):
                values.setdefault(tensor, result)
            for tensor in node.inputs:
                uses[tensor] -= 1
                if not uses[tensor]:
                    del values[tensor]
        return [values[tensor] for tensor in wanted]

    def predict(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The model's flat outputs for its flat `inputs`, in inference mode."""
        return self.run(self.feed(inputs), self.outputs)

    def unchanged(self, altered: Collection[Node]) -> list[int]:
        """The tensors to cache, so that only what `altered` affects has to run."""
        changing = self.downstream(altered)
        read = {*self.outputs, *(t for node in changing for t in node.inputs)}
        return sorted(t for t in read if self.makers.get(t) not in changing)

    def example_bytes(self, tensor: int) -> int:
        """The size of a tensor for one example, in float32."""
        shape = () if self.specs[tensor] is None else self.specs[tensor].shape
        return 4 * math.prod(size or 1 for size in shape) // self.batch_size

    def chunk_size(self, gradients: bool = False) -> int:
        """How many examples to run at once, so that memory stays bounded."""
        sizes = list(map(self.example_bytes, range(len(self.specs))))
        fitting = _TENSOR_BYTES // max(sizes)
        if gradients:
            fitting = min(fitting, _TAPE_BYTES // sum(sizes))
        return max(1, min(_LARGEST_CHUNK, fitting))
