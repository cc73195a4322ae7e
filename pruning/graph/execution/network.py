"""A model as a flat list of operations, and the executor that runs them."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import keras
import numpy as np

from unitprune.backend import sequence_masks
from unitprune.backend.tensors import Tensor
from unitprune.graph.execution import memory, vocabularies
from unitprune.graph.execution.nodes import Node, Scope, refs
from unitprune.utils import checks, names

# The limits for one chunk of examples: on its largest tensor, and on all of them
# together where gradients need them all.
_TENSOR_BYTES = 48 * 2**20
_TAPE_BYTES = 384 * 2**20
_LARGEST_CHUNK = 512
_PADDING_INPUTS = ("padding_mask", "attention_mask")

Call = Callable[[Node, list[Tensor]], list[Tensor]]


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """A traced model.

    Attributes:
        root: The model itself, with its nesting.
        nodes: Every operation, nested ones included, in an order that can run.
        specs: Shape and dtype of each tensor, for `batch_size` examples.
        reasons: Why each composite layer that was not opened is whole, by its `id`.
        closed: The classes whose graphs proved wrong, each with that reason.
        losses: What the graph lacks of a subclassed model's behaviour in training.
        fixed_batch: The only batch size that the model itself takes, or None. The
            network takes any number of examples, and runs them as `Model.predict`
            would at that size.
        texts: The examples that gave sequences of tokens their length in `specs`.
    """

    root: Scope
    nodes: tuple[Node, ...]
    specs: tuple[keras.KerasTensor, ...]
    reasons: Mapping[int, str]
    closed: Mapping[type, str]
    losses: tuple[str, ...]
    fixed_batch: int | None
    texts: np.ndarray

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

    @property
    def probe_size(self) -> int:
        """The fewest examples that show a mix-up between them."""
        return self.fixed_batch or 2

    def rows(self, tensor: int) -> int:
        """How much of a tensor's first axis one example takes: 1, or its time steps."""
        return max(1, self.specs[tensor].shape[0] // self.batch_size)

    @functools.cached_property
    def masked(self) -> set[int]:
        """The tensors that may carry the mask of a padded sequence."""
        found: set[int] = set()
        for node in self.nodes:
            if found.intersection(node.inputs) or sequence_masks.starts_mask(node.op):
                found.update(filter(self._has_time_steps, node.outputs))
        return found

    def _has_time_steps(self, tensor: int) -> bool:
        """Whether it has an axis for them, or has them folded into its batch axis."""
        spec = self.specs[tensor]
        return spec is not None and (
            len(spec.shape) > 2 or spec.shape[:1] != (self.batch_size,)
        )

    def remask(self, tensor: int, x: Tensor, like: Tensor) -> Tensor:
        """Gives a new value of a tensor the sequence mask that `like` has."""
        return (
            sequence_masks.with_mask(x, sequence_masks.mask_of(like))
            if tensor in self.masked
            else x
        )

    def unpadded(self, tensor: int, x: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """True for the time steps of a tensor's value that are no padding, or None.

        That is its Keras mask or else, as in keras-hub, an input such as
        `padding_mask` that has as many steps.
        """
        if tensor in self.masked and (mask := sequence_masks.mask_of(x)) is not None:
            return mask
        for layer, values in zip(
            keras.tree.flatten(self.root.declared), inputs, strict=True
        ):
            steps = len(x.shape) == 3 and tuple(values.shape[1:]) == (x.shape[1],)
            if steps and layer.name.endswith(_PADDING_INPUTS):
                return keras.ops.cast(values, "bool")
        return None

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

    def calls(self, node: Node) -> int:
        """How often the node's layer is called."""
        return self._calls[id(node.op)]

    def is_shared(self, node: Node) -> bool:
        """Whether the node's layer is called more than once."""
        return self.calls(node) > 1

    @functools.cached_property
    def _names(self) -> names.Names[Node]:
        """The first call of each layer, by its path."""
        first_calls: dict[tuple[str, int], Node] = {}
        hidden_states = {tensor for node in self.nodes for tensor in node.hidden_states}
        for node in self.nodes:
            if (
                isinstance(node.layer, keras.Layer)
                and node.outputs[0] not in hidden_states
            ):
                key = node.path, id(node.layer)
                # Of a layer's pieces, the last has its output.
                if first_calls.setdefault(key, node).op is not node.op:
                    first_calls[key] = node
        paths = ((node.path, node) for node in first_calls.values())
        return names.Names("layer", paths, identity=lambda node: id(node.layer))

    def name(self, node: Node) -> str:
        """The layer's own name, or its path where nesting makes that ambiguous."""
        own = node.op.name
        found = [] if self._names.is_ambiguous(own) else self._names.find(own)
        return own if len(found) == 1 and found[0].layer is node.layer else node.path

    def find(self, name: str) -> Node:
        """The first call of the layer with this name or path."""
        found = self._names.find(name) if isinstance(name, str) else []
        if not found:
            layers = (n for n in self.nodes if isinstance(n.layer, keras.Layer))
            ranked = sorted(layers, key=lambda node: not hasattr(node.op, "kernel"))
            raise ValueError(checks.unknown("layer", name, map(self.name, ranked)))
        if len(found) > 1:
            raise ValueError(f"Several layers have the path {name!r}. Rename them.")
        return found[0]

    def inside(self, name: str) -> list[Node]:
        """The nodes in the nested models with this name or path."""
        nested = (node for node in self.nodes if names.is_inside(node.path, name))
        return [node for node in nested if node.op.name != name]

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
        found = {node.host or node for node in starts}
        for node in self.nodes:
            if any(self.makers.get(tensor) in found for tensor in node.inputs):
                found.add(node)
        return found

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

    def shape(self, tensor: int, inputs: Sequence[Tensor]) -> tuple[int, ...]:
        """A tensor's shape for some inputs, whose texts may set its length."""
        if any(vocabularies.has_open_length(node.op) for node in self.nodes):
            return tuple(self.run(self.feed(inputs), [tensor])[0].shape)
        return len(inputs[0]) * self.rows(tensor), *self.specs[tensor].shape[1:]

    def unchanged(self, altered: Collection[Node]) -> list[int]:
        """The tensors to cache, so that only what `altered` affects has to run."""
        # A cache would lose the masks of sequences.
        masking = [self.makers[tensor] for tensor in self.masked]
        changing = self.downstream([*altered, *masking])
        read = {*self.outputs, *(t for node in changing for t in node.inputs)}
        return sorted(t for t in read if self.makers.get(t) not in changing)

    def example_bytes(self, tensor: int) -> int:
        """The size of a tensor for one example, in float32."""
        shape = () if self.specs[tensor] is None else self.specs[tensor].shape
        return 4 * math.prod(size or 1 for size in shape) // self.batch_size

    @functools.cached_property
    def _all_bytes(self) -> list[int]:
        """The size for one example of each tensor, and of those inside the nodes."""
        inner = memory.inner_values(self.nodes, self.specs, self.batch_size)
        outer = map(self.example_bytes, range(len(self.specs)))
        return [*outer, *(4 * count for count in inner)]

    def chunk_size(self, gradients: bool = False) -> int:
        """How many examples to run at once, so that memory stays bounded.

        It is a multiple of the model's batch size, if that is fixed.
        """
        fitting = min(_LARGEST_CHUNK, _TENSOR_BYTES // max(self._all_bytes))
        if gradients:
            fitting = min(fitting, _TAPE_BYTES // sum(self._all_bytes))
        return max(1, fitting // self.batch_size) * self.batch_size
