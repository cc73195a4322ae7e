"""The steps of a traced model: calls, layers in pieces, and nested models."""

import dataclasses
import functools
import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import keras

from unitprune import backend
from unitprune.backend import isolation, keras_internals, sublayers
from unitprune.backend.tensors import Tensor
from unitprune.graph.execution import depthwise, fixed_batch

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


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


class Piece(keras.Operation):
    """A part of what one stock layer does."""

    def __init__(self, layer: keras.Layer) -> None:
        super().__init__(name=layer.name)
        self.layer = layer

    def inner_values(self, *args: Any, **kwargs: Any) -> list[int]:
        """The size of each large tensor inside a call on these symbolic arguments."""
        return []


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One call of a layer or of a `keras.ops` operation.

    Attributes:
        op: The layer or operation. A shared layer has several nodes.
        scope: Names of the nested models that it came from, outermost first.
        arguments: The call's `(args, kwargs)`, with a `Ref` for each tensor.
        outputs: The tensors that it makes.
        hidden_states: For a recurrent layer, the tensors of its states at each step.
        host: If it stands for a product deep inside a call, that call.
        fixed_rows: If it may take only one batch size, each input's length at that.
    """

    op: Any
    scope: tuple[str, ...]
    arguments: Arguments
    outputs: tuple[int, ...]
    hidden_states: tuple[int, ...] = ()
    host: "Node | None" = None
    fixed_rows: tuple[int, ...] = ()

    @property
    def layer(self) -> Any:
        """The user's layer: `op`, or the one that `op` is a piece of."""
        return self.op.layer if isinstance(self.op, Piece) else self.op

    @functools.cached_property
    def inputs(self) -> tuple[int, ...]:
        """The tensors that it reads."""
        return refs(self.arguments)

    @property
    def path(self) -> str:
        """Its name, after those of the models around it: `outer/inner`."""
        return "/".join((*self.scope, self.op.name))

    @functools.cached_property
    def _fastest(self) -> Any:
        faster = depthwise.faster_op(self.op)
        return (
            keras_internals.shallow_copy(self.op, convolution_op=faster)
            if faster
            else self.op
        )

    @functools.cached_property
    def _needs_isolation(self) -> bool:
        """Whether it might remember the call, or draw random numbers."""
        if isinstance(self.layer, keras.Layer):
            return sublayers.runs_own_code(self.layer) or bool(
                sublayers.states(self.layer)
            )
        return not isinstance(self.op, Entry) and not sublayers.is_stock(type(self.op))

    @functools.cached_property
    def _in_batches(self) -> fixed_batch.Function:
        return fixed_batch.in_batches(self.op, self._call, self.fixed_rows)

    def __call__(
        self, inputs: Sequence[Tensor], as_it_is: bool = False
    ) -> list[Tensor]:
        """Runs the call in inference mode, with a faster kernel unless `as_it_is`.

        The layer is left as it was, and any noise is the same in each call.
        """
        if self.fixed_rows and (
            inputs[0].shape[0] != self.fixed_rows[0] or fixed_batch.is_carrying()
        ):
            return self._in_batches(inputs)
        if not self._needs_isolation:
            return self._call(inputs, as_it_is)
        with isolation.isolated(self.op.name):
            return self._call(inputs, as_it_is)

    def _call(self, inputs: Sequence[Tensor], as_it_is: bool = False) -> list[Tensor]:
        args, kwargs = fill(self.arguments, inputs)
        if isinstance(self.op, keras.Layer):
            positional = len(args) > 1 and "training" in (
                inspect.signature(self.op.call).bind_partial(*args).arguments
            )
            if not positional:
                kwargs = {**kwargs, "training": False}
        op = self.op if as_it_is else self._fastest
        outputs = keras.tree.flatten(op(*args, **kwargs))
        return outputs if as_it_is else list(map(backend.dense, outputs))


@dataclasses.dataclass(frozen=True, eq=False)
class Whole:
    """One call of a layer that runs as several `steps`, kept so as to rebuild it."""

    op: keras.Layer
    arguments: Arguments
    outputs: tuple[int, ...]
    steps: tuple["Step", ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Scope:
    """One call of a model or an opened layer, kept so as to rebuild it.

    Attributes:
        model: The model or layer.
        declared: Its input layers, in the structure of its inputs.
        inputs: The network's tensors for those inputs.
        steps: Its operations and nested models, in order.
        result: Its outputs in their structure, as `Ref`s.
        arguments: How the model around it calls it, as in `Node`.
        opened: If its graph comes from tracing its `call`, the arguments of that.
    """

    model: keras.Model
    declared: Any
    inputs: tuple[int, ...]
    steps: tuple["Step", ...]
    result: Any
    arguments: Arguments
    opened: Arguments | None


Step = Node | Whole | Scope
