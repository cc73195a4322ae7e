"""What a rule can declare about a layer. The engine derives all else from it."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, TypeAlias

import keras
import numpy as np

from unitprune.backend.tensors import Tensor
from unitprune.graph.execution.network import Network
from unitprune.graph.execution.nodes import Arguments, Node
from unitprune.graph.groups import sums
from unitprune.graph.groups.call import Call
from unitprune.graph.groups.facts import (
    Cost,
    Facts,
    Live,
    Norm,
    Offset,
    Role,
    Units,
    UnitTable,
    Weight,
)
from unitprune.graph.groups.linear import Ids, Linear, Transform, View

RoleName = Literal["pointwise", "routing", "other"]
Kernel: TypeAlias = keras.Variable | View


class Flow(Call):
    """A rule's view of one call of its layer.

    Units are arrays of ids. Those on an input that the rule neither consumes nor
    passes on are locked, with its `obstacle` as the reason.
    """

    def __init__(self, network: Network, table: UnitTable, node: Node) -> None:
        super().__init__(network, table, node)
        self._facts = table.facts[node] = Facts()

    # Where the units go.

    def consume(self, axis: int = -1, index: int = 0) -> Ids:
        """The units along an input's axis: locked ones, if it has none there."""
        shape, units = self.input_shape(index), self.incoming(index)
        if units is not None and units.axis == axis % len(shape):
            self.ignore(index)
            return units.ids
        self.obstacle("works along another axis")
        maker = self._network.makers.get(self._node.inputs[index])
        origin = repr(self._network.name(maker)) if maker else "a model input"
        if maker and (reason := self._network.reasons.get(id(maker.op))):
            origin += f", which {reason}"
        ids = self.new(shape[axis])
        self.lock(ids, f"{self.label} ties them to the fixed width of {origin}")
        return ids

    def ignore(self, index: int) -> None:
        """States that an input may have any width."""
        self._facts.followed.add(self._node.inputs[index])

    def produce(self, axis: int = -1, width: str | None = None) -> Ids:
        """New units along an output axis, counted by the config field `width`."""
        ids = self.make(self.output_shape()[axis], width)
        self.emit(axis, ids)
        return ids

    def make(self, count: int, width: str | None = None) -> Ids:
        """New units on no output yet, counted by the config field `width`."""
        ids = self.new(count)
        self._facts.made.append(ids)
        if width:
            self.width(width, ids)
        return ids

    def new(self, count: int) -> Ids:
        """Ids that can go only where they are tied to produced units."""
        return self._table.new(count)

    def emit(self, axis: int, ids: Ids, index: int = 0) -> None:
        """States which units lie along an axis of an output."""
        self._place(self._node.outputs[index], axis, ids)

    def emit_state(self, axis: int, ids: Ids, direction: int = 0) -> None:
        """States which units lie along an axis of a recurrent layer's states."""
        self._place(self._node.hidden_states[direction], axis, ids)

    def _place(self, tensor: int, axis: int, ids: Ids) -> None:
        rank = len(self._network.specs[tensor].shape)
        self._table.units[tensor] = Units(axis % rank, ids)

    def carry(self, role: RoleName | None = None, axis: int | None = None) -> None:
        """Passes the first input's units on, if they lie along `axis` (None: any)."""
        if role or self._facts.role is Role.OPAQUE:
            self.role(role or "other")
        units = self.incoming()
        if units is None:
            return
        if axis is None or units.axis == axis % len(self.input_shape()):
            self.emit(units.axis if axis is None else axis, self.consume(units.axis))
        else:
            self.obstacle("works along another axis")

    def through(self, axis: int = -1) -> Ids:
        """The units along an axis of the input, which pass on to the output."""
        self.carry(axis=axis)
        return self.consume(axis)

    def name_units(self, ids: Ids) -> None:
        """States that the layer's name stands for these units, not its output's."""
        self._facts.named = ids

    # Which units go together, and which must stay.

    def tie(self, first: Ids, second: Ids) -> None:
        """States that two arrays of units must go together, one by one."""
        self._table.ties.append((first, second))

    def tie_blocks(self, ids: Ids, blocks: int) -> Ids:
        """Makes equal blocks of units lose the same positions. Returns the first."""
        first = ids[: len(ids) // blocks]
        self.tie(np.tile(first, blocks), ids)
        return first

    def share(self, key: Hashable, ids: Ids) -> None:
        """Ties the units that any call gives with the same key."""
        self._table.claim(key, ids)

    def lock(self, ids: Ids, reason: str) -> None:
        """Keeps units from being removed."""
        self._table.locks.append((ids, reason))

    def obstacle(self, reason: str) -> None:
        """Says why units that the rule does not follow are locked.

        The reason is the rest of a sentence that starts with the layer.
        """
        self._facts.obstacle = reason

    # What a narrow copy of the layer needs.

    def weight(
        self,
        variable: keras.Variable | None,
        axes: Sequence[Ids | None],
        masked: bool = True,
        scored: bool = True,
    ) -> None:
        """States the units along a variable's last axes.

        Args:
            variable: One of the layer's. None is skipped.
            axes: The units along each axis, or None for an axis without any.
            masked: False for statistics, which a mask leaves alone.
            scored: False for a matrix that scorers should not take for a kernel.
        """
        if variable is None:
            return
        shape = tuple(variable.shape)
        full = (*[None] * (len(shape) - len(axes)), *axes)
        counts = [None if ids is None else len(ids) for ids in full]
        if len(full) > len(shape) or any(
            count not in (None, size) for count, size in zip(counts, shape, strict=True)
        ):
            raise ValueError(
                f"The rule of {self.label} is wrong: it gives {counts} units for "
                f"{variable.name!r}, whose shape is {shape}."
            )
        is_kernel = scored and len(shape) > 1 and variable.name != "bias"
        output_axis = self._last_made_axis(full) if is_kernel else None
        self._facts.variables.append(variable)
        self._table.weights.setdefault(
            id(variable), Weight(variable, full, masked, output_axis)
        )
        for axis, ids in enumerate(full):
            if ids is not None:
                self.share((id(variable), axis), ids)

    def _last_made_axis(self, axes: Sequence[Ids | None]) -> int | None:
        for axis, ids in reversed(list(enumerate(axes))):
            if ids is not None and any(ids[0] in made for made in self._facts.made):
                return axis
        return None

    def width(self, field: str, ids: Ids) -> None:
        """States that a config field counts these units."""
        self.setting(field, lambda live: int(live(ids).sum()))

    def setting(self, field: str, value: Callable[[Live], Any]) -> None:
        """States a config field as a function of which units stay."""
        self._facts.settings[field] = value

    def rewrite(self, arguments: Callable[[Live], Arguments]) -> None:
        """States the call's `(args, kwargs)` as a function of which units stay."""
        self._facts.rewrite = arguments

    # What the layer computes, for costs, repairs and the check of a cut.

    def role(
        self,
        name: RoleName,
        *,
        passes_shift: bool = False,
        takes_max: bool = False,
        multiplies: bool = False,
        drops_batch: bool = False,
    ) -> None:
        """States what kind of operation this is.

        Args:
            name: "pointwise" changes each value on its own. "routing" pools, pads or
                moves values, and keeps zero at zero. "other" is anything else.
            passes_shift: A constant added to an input adds to the output.
            takes_max: It is max pooling.
            multiplies: It multiplies its inputs, value by value.
            drops_batch: It reduces over the batch.
        """
        self._facts.role = Role(name)
        self._facts.passes_shift = passes_shift
        self._facts.takes_max = takes_max
        self._facts.multiplies = multiplies
        self._facts.drops_batch = drops_batch

    def view(
        self,
        source: Kernel,
        shape: Sequence[int],
        read: Transform | None = None,
        write: Transform | None = None,
    ) -> View:
        """A variable or view as a product needs it: reshaped, or through `read`.

        `write` is the inverse of `read`, with zeros for what that leaves out.
        """
        if read is None or write is None:
            return View.of(source).reshaped(shape)
        return View.of(source).then(shape, read, write)

    def linear(
        self, kernel: Kernel, bias: Any, inputs: Ids, outputs: Ids, **details: Any
    ) -> None:
        """States that the output is one product, with a bias and an activation.

        The bias is declared as a weight, and the arguments are those of `product`.
        """
        axis = details.get("axis", -1)
        positions = list(self.output_shape())
        del positions[axis]
        self._facts.role = Role.LINEAR
        self._facts.linear = _linear(kernel, bias, inputs, outputs, positions, details)
        self.weight(bias, (outputs,))
        if bias is not None:
            self._facts.offset = Offset(bias, axis, 1)

    def product(
        self,
        kernel: Kernel,
        bias: Kernel | None,
        inputs: Ids,
        outputs: Ids,
        *,
        index: int = 0,
        state: int | None = None,
        positions: Sequence[int] | None = None,
        counted: bool = True,
        **details: Any,
    ) -> None:
        """States that the layer reads an input only as `x @ kernel + bias`.

        Args:
            kernel: A variable or view, [inputs, outputs].
            bias: A variable or view, [outputs], or None.
            inputs: The units of the kernel's rows.
            outputs: Those of its columns.
            index: Which input `x` is.
            state: If `x` is a recurrent layer's state, the number of its direction.
            positions: The product's shape without its units. By default, that of `x`.
            counted: False if the rule declares these MACs with `cost`.
            **details: Further fields of `Linear`, such as `product` and `fit`.
        """
        node = self._node
        tensor = node.inputs[index] if state is None else node.hidden_states[state]
        if positions is None:
            positions = self._network.specs[tensor].shape[:-1]
        linear = _linear(kernel, bias, inputs, outputs, positions, details)
        self._facts.inner.append((tensor, linear))
        if counted:
            self.cost((*positions, *linear.kernel.shape), inputs, outputs)

    def sum_over(self, *indices: int, normalized: bool = False) -> Ids:
        """States that the layer multiplies these inputs and adds up their units.

        Args:
            *indices: One input or several, each of which has units.
            normalized: Whether it first scales each input to length 1.

        Returns:
            The units, which are tied across the inputs.
        """
        tensors = [self._node.inputs[index] for index in indices]
        ids = self._table.units[tensors[0]].ids
        for index, tensor in zip(indices, tensors, strict=True):
            self.tie(ids, self.consume(self._table.units[tensor].axis, index))
        sums.declare(self._network, self._table, self._node, tensors, normalized)
        return ids

    def activation(self, name: str) -> None:
        """States the name of the Keras activation that the layer ends with."""
        self._facts.activation = name

    def mixes(
        self, reference: Callable[[Tensor, Tensor], Tensor] | None = None
    ) -> None:
        """States that the layer mixes its units, as softmax does: they are inexact.

        Args:
            reference: For a layer with weights, its output for an input and a mask
                that is 1 for the units that stay.
        """
        self._facts.mixes = True
        self._facts.reference = reference

    def batch_norm(
        self,
        axis: int,
        mean: keras.Variable,
        variance: keras.Variable,
        gamma: keras.Variable | None,
        beta: keras.Variable | None,
        epsilon: float,
    ) -> None:
        """States that the layer is batch norm, whose statistics a repair may set."""
        self._facts.norm = Norm(mean, variance, gamma, beta, epsilon)
        self._facts.offset = Offset(mean, axis, -1)

    def cost(self, sizes: Sequence[Any], *factors: Ids | None) -> None:
        """Adds `prod(sizes)` MACs, which fall with the kept share of each factor."""
        if None in sizes:
            self._facts.open_size = True
            return
        macs = self._facts.macs = self._facts.macs or []
        if count := math.prod(sizes):
            macs.append(Cost(count, tuple(x for x in factors if x is not None)))


def _linear(
    kernel: Kernel,
    bias: Kernel | None,
    inputs: Ids,
    outputs: Ids,
    positions: Sequence[int],
    details: dict[str, Any],
) -> Linear:
    bias = None if bias is None else View.of(bias)
    return Linear(View.of(kernel), bias, inputs, outputs, tuple(positions), **details)
