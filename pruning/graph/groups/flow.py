"""What a rule can declare about a layer. The engine derives all else from it."""

import dataclasses
import enum
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from unitprune.backend.tensors import Tensor
from unitprune.graph.execution.network import Network
from unitprune.graph.execution.nodes import Arguments, Node, Ref
from unitprune.graph.groups.linear import Ids, Linear, View

# From some unit ids to True for those that stay.
Live = Callable[[Ids], np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class Units:
    """Which unit each position along one axis of a tensor belongs to."""

    axis: int
    ids: Ids


@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    """A variable, with the units along each of its axes, or None.

    `masked` is False for statistics, which a mask leaves alone.
    """

    variable: keras.Variable
    axes: tuple[Ids | None, ...]
    masked: bool

    @property
    def carrier(self) -> Ids | None:
        """The units along its last axis that has any."""
        return next((ids for ids in reversed(self.axes) if ids is not None), None)


class Cost(NamedTuple):
    """A count that shrinks in step with each of some runs of units."""

    whole: int
    factors: tuple[Ids, ...]


class Offset(NamedTuple):
    """A variable that is added (`sign` 1) or subtracted (-1) along an axis."""

    variable: keras.Variable
    axis: int
    sign: int


class Norm(NamedTuple):
    """A layer that computes `gamma * (x - mean) / sqrt(variance + epsilon) + beta`."""

    mean: keras.Variable
    variance: keras.Variable
    gamma: keras.Variable | None
    beta: keras.Variable | None
    epsilon: float


class Role(enum.Enum):
    """What a node does to the units that reach it."""

    OPAQUE = "nothing is known, so they are locked"
    LINEAR = "consumes them and produces new ones"
    POINTWISE = "changes each value on its own: an activation, batch norm or a sum"
    ROUTING = "pools, pads or moves values, and keeps zero at zero"
    OTHER = "anything else that a rule follows"


@dataclasses.dataclass(eq=False)
class Facts:
    """What the rule of one node has declared.

    Attributes:
        role: See `Role`.
        linear: Its product, if its output is just that.
        inner: The products further inside it, each with the tensor that it reads.
        made: The units that it produces.
        named: The units that the layer's name stands for, if not its output's.
        variables: Its declared weights.
        settings: The config fields that depend on which units stay.
        rewrite: Likewise gives the call's arguments.
        activation: The name of the activation that it ends with, if any.
        mixes: Whether it mixes the units, as softmax does.
        reference: If it mixes and has weights, its output for an input and the
            mask of the units that stay.
        passes_shift: Whether a constant added to an input adds to the output.
        takes_max: Whether it is max pooling.
        offset: Its bias or mean, which can take up a constant.
        norm: Its variables, if it is batch norm.
        macs: Its multiply-accumulates for a batch. None: not declared.
        open_size: Whether they depend on a size that only the data tells.
        obstacle: Why it does not follow some units, or any.
    """

    role: Role = Role.OPAQUE
    linear: Linear | None = None
    inner: list[tuple[int, Linear]] = dataclasses.field(default_factory=list)
    made: list[Ids] = dataclasses.field(default_factory=list)
    named: Ids | None = None
    variables: list[keras.Variable] = dataclasses.field(default_factory=list)
    settings: dict[str, Callable[[Live], Any]] = dataclasses.field(default_factory=dict)
    rewrite: Callable[[Live], Arguments] | None = None
    activation: str | None = None
    mixes: bool = False
    reference: Callable[[Tensor, Tensor], Tensor] | None = None
    passes_shift: bool = False
    takes_max: bool = False
    offset: Offset | None = None
    norm: Norm | None = None
    macs: list[Cost] | None = None
    open_size: bool = False
    obstacle: str = ""


class UnitTable:
    """Every unit id of a network, with the ties and locks declared so far."""

    def __init__(self) -> None:
        self.count = 0
        self.units: dict[int, Units] = {}
        self.weights: dict[int, Weight] = {}
        self.ties: list[tuple[Ids, Ids]] = []
        self.locks: list[tuple[Ids, str]] = []
        self._claimed: dict[Hashable, Ids] = {}

    def new(self, width: int) -> Ids:
        """Ids for `width` new units."""
        self.count += width
        return np.arange(self.count - width, self.count)

    def claim(self, key: Hashable, ids: Ids) -> None:
        """Ties `ids` to whichever units were given with this key before."""
        first = self._claimed.setdefault(key, ids)
        if first is not ids:
            self.ties.append((first, ids))


class Flow:
    """A rule's view of one call of its layer.

    Units on an input that the rule neither consumes nor carries on are locked,
    with `obstacle` as the reason.
    """

    def __init__(self, network: Network, unit_table: UnitTable, node: Node) -> None:
        self.network, self.node = network, node
        self.facts = Facts()
        self.followed: set[int] = set()
        self.obstacle = "has no pruning rule (`unitprune.rule` adds one)"
        self._ledger = unit_table

    @property
    def label(self) -> str:
        """The layer's name and class, for messages."""
        return f"{self.network.name(self.node)!r} ({type(self.node.layer).__name__})"

    def input_shape(self, index: int = 0) -> tuple[Any, ...]:
        """The shape of an input, batch axis included."""
        return self.network.specs[self.node.inputs[index]].shape

    @property
    def output_shape(self) -> tuple[Any, ...]:
        """The shape of the first output, batch axis included."""
        return self.network.specs[self.node.outputs[0]].shape

    def incoming(self, index: int = 0) -> Units | None:
        """The units on an input, if it has any."""
        return self._ledger.units.get(self.node.inputs[index])

    def outgoing(self) -> Units | None:
        """The units declared on the first output so far, if any."""
        return self._ledger.units.get(self.node.outputs[0])

    def index(self, ref: Ref) -> int:
        """Which input one of the call's arguments is."""
        return self.node.inputs.index(ref.tensor)

    def shape_of(self, argument: Any) -> tuple[Any, ...]:
        """The shape of one of the call's arguments, be it a tensor or a constant."""
        if isinstance(argument, Ref):
            return self.network.specs[argument.tensor].shape
        return tuple(np.shape(argument))

    def consume(self, axis: int = -1, index: int = 0) -> Ids:
        """The units along an input's axis: locked ones, if it has none there."""
        shape, units = self.input_shape(index), self.incoming(index)
        if units is not None and units.axis == axis % len(shape):
            self.followed.add(self.node.inputs[index])
            return units.ids
        self.obstacle = "works along another axis"
        maker = self.network.makers.get(self.node.inputs[index])
        origin = repr(self.network.name(maker)) if maker else "a model input"
        if maker and (reason := self.network.reasons.get(id(maker.op))):
            origin += f", which {reason}"
        ids = self.new(shape[axis])
        self.lock(ids, f"{self.label} ties them to the fixed width of {origin}")
        return ids

    def new(self, width: int) -> Ids:
        """Ids that can go only where they are tied to produced ones."""
        return self._ledger.new(width)

    def make(self, count: int, width: str | None = None) -> Ids:
        """New units, counted by the config field `width`."""
        self.facts.made.append(ids := self.new(count))
        if width:
            self.width(width, ids)
        return ids

    def produce(self, axis: int = -1, width: str | None = None) -> Ids:
        """New units along an output axis, counted by the config field `width`."""
        ids = self.make(self.output_shape[axis], width)
        self.emit(axis, ids)
        return ids

    def emit(self, axis: int, ids: Ids, tensor: int | None = None) -> None:
        """States which units lie along an axis of the first output, or of `tensor`."""
        tensor = self.node.outputs[0] if tensor is None else tensor
        self._ledger.units[tensor] = Units(
            axis % len(self.network.specs[tensor].shape), ids
        )

    def carry(self, role: Role = Role.OTHER, axis: int | None = None) -> None:
        """Passes the first input's units on, if they lie along `axis` (None: any)."""
        self.facts.role = role
        units = self.incoming()
        if units is None:
            return
        if axis is None or units.axis == axis % len(self.input_shape()):
            self.emit(units.axis if axis is None else axis, self.consume(units.axis))
        else:
            self.obstacle = "works along another axis"

    def through(self, axis: int = -1, role: Role = Role.OTHER) -> Ids:
        """The units along an axis of the input, which pass on to the output."""
        self.carry(role, axis)
        return self.consume(axis)

    def weight(
        self,
        variable: keras.Variable | None,
        axes: Sequence[Ids | None],
        masked: bool = True,
    ) -> None:
        """States the units along a variable's last axes. Skips a missing one."""
        if variable is None:
            return
        full = (*[None] * (len(variable.shape) - len(axes)), *axes)
        counts = [None if ids is None else len(ids) for ids in full]
        if len(full) > len(variable.shape) or any(
            count not in (None, size)
            for count, size in zip(counts, variable.shape, strict=True)
        ):
            raise ValueError(
                f"The rule of {self.label} is wrong: it gives {counts} units for "
                f"{variable.name!r}, whose shape is {tuple(variable.shape)}."
            )
        self.facts.variables.append(variable)
        self._ledger.weights.setdefault(id(variable), Weight(variable, full, masked))
        for axis, ids in enumerate(full):
            if ids is not None:
                self.share((id(variable), axis), ids)

    def product(
        self,
        kernel: Any,
        bias: Any,
        inputs: Ids,
        outputs: Ids,
        tensor: int | None = None,
        **details: Any,
    ) -> None:
        """States that the layer reads its input only as `x @ kernel + bias`.

        Args:
            kernel: A variable or `View`, [inputs, outputs].
            bias: Likewise [outputs], or None.
            inputs: The units of the kernel's rows.
            outputs: Those of its columns.
            tensor: `x`, if not the first input.
            **details: Further fields of `Linear`.
        """
        tensor = self.node.inputs[0] if tensor is None else tensor
        places = details.pop("places", self.network.specs[tensor].shape[:-1])
        linear = Linear(
            View.of(kernel), View.of(bias), inputs, outputs, places, **details
        )
        self.facts.inner.append((tensor, linear))
        self.cost((*places, *linear.kernel.shape), inputs, outputs)

    def cost(self, sizes: Sequence[Any], *factors: Ids | None) -> None:
        """Adds as many MACs as the product of `sizes`, in step with some units."""
        if None in sizes:
            self.facts.open_size = True
            return
        cost = Cost(math.prod(sizes), tuple(ids for ids in factors if ids is not None))
        self.facts.macs = [*(self.facts.macs or ()), cost]

    def width(self, field: str, ids: Ids) -> None:
        """States that a config field counts these units."""
        self.setting(field, lambda live: int(live(ids).sum()))

    def setting(self, field: str, value: Callable[[Live], Any]) -> None:
        """States a config field as a function of which units stay."""
        self.facts.settings[field] = value

    def share(self, key: Hashable, ids: Ids) -> None:
        """Ties the units that every call gives with the same key."""
        self._ledger.claim(key, ids)

    def tie(self, first: Ids, second: Ids) -> None:
        """States that two runs of units must go together, one by one."""
        self._ledger.ties.append((first, second))

    def tie_blocks(self, ids: Ids, blocks: int) -> Ids:
        """Makes equal blocks of units lose the same places. Returns the first."""
        first = ids[: len(ids) // blocks]
        self.tie(np.tile(first, blocks), ids)
        return first

    def lock(self, ids: Ids, reason: str) -> None:
        """Keeps units from being removed."""
        self._ledger.locks.append((ids, reason))


def channel_axis(layer: Any) -> int:
    """The axis of the channels, for a layer with a `data_format`."""
    return 1 if layer.data_format == "channels_first" else -1


def axes_of(axis: Any, rank: int) -> list[int]:
    """One axis, several or None (all) as a list with no negative numbers."""
    return [
        each % rank
        for each in (range(rank) if axis is None else keras.tree.flatten(axis))
    ]
