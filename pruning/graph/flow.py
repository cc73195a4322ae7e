"""What a rule can declare about a layer. The engine derives all else from it."""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from unitprune.graph.backend import Tensor
from unitprune.graph.network import Network, Node

Ids = np.ndarray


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


@dataclasses.dataclass(frozen=True, eq=False)
class Linear:
    """A layer that computes `activation(product(x, kernel) + bias)`.

    Attributes:
        product: Applies any kernel [..., inputs, outputs] to a tensor.
        patches: From an input to a view [examples, *positions, *window, inputs] of
            what the kernel is multiplied with at each position of the output.
        axis: The axis of the units, in the layer's input and in its output.
        kind: "conv" or "dense".
        padded: Whether the product sees zeros beyond the border.
    """

    product: Callable[[Tensor, Tensor], Tensor]
    patches: Callable[[np.ndarray], np.ndarray]
    kernel: keras.Variable
    bias: keras.Variable | None
    activation: Callable[[Tensor], Tensor]
    axis: int
    kind: str
    padded: bool = False

    def apply(self, x: Tensor, kernel: Tensor = None) -> Tensor:
        """The product alone, at the precision of the weights."""
        kernel = self.kernel.value if kernel is None else kernel
        return self.product(keras.ops.cast(x, self.kernel.dtype), kernel)

    def add_bias(self, product: Tensor, shift: Tensor = None) -> Tensor:
        """Adds the layer's bias to a product, and `shift` [outputs] with it."""
        if self.bias is not None:
            shift = self.bias.value if shift is None else self.bias.value + shift
        if shift is None:
            return product
        return product + along(shift, self.axis, len(product.shape))

    def activate(self, total: Tensor, dtype: str) -> Tensor:
        """The layer's output, of type `dtype`, from its product plus its bias."""
        return self.activation(keras.ops.cast(total, dtype))


def along(values: Tensor, axis: int, rank: int) -> Tensor:
    """Shapes values [units] or [examples, units] to broadcast along `axis`."""
    shape = [1] * rank
    shape[axis] = values.shape[-1]
    if len(values.shape) == 2:
        shape[0] = -1
    return keras.ops.reshape(values, shape)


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
    POINTWISE = "changes each unit's values: an activation, batch norm or a sum"
    ROUTING = "pools, pads or moves values, and keeps zero at zero"


@dataclasses.dataclass(eq=False)
class Facts:
    """What the rule of one node has declared.

    Attributes:
        role: See `Role`.
        linear: Its product, if the role is `LINEAR`.
        widths: The config fields that count units, with those units.
        activation: The name of the activation that it ends with, if any.
        mixes: Whether that activation mixes the units, as softmax does.
        passes_shift: Whether a constant added to an input adds to the output.
        takes_max: Whether it is max pooling.
        offset: Its bias or mean, which can take up a constant.
        norm: Its variables, if it is batch norm.
        macs: Multiply-accumulates of a layer with no `linear`. None: unknown.
    """

    role: Role = Role.OPAQUE
    linear: Linear | None = None
    widths: dict[str, Ids] = dataclasses.field(default_factory=dict)
    activation: str | None = None
    mixes: bool = False
    passes_shift: bool = False
    takes_max: bool = False
    offset: Offset | None = None
    norm: Norm | None = None
    macs: int | None = None


class Ledger:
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

    Units on an input that the rule neither consumes nor carries on are locked.
    """

    def __init__(self, network: Network, ledger: Ledger, node: Node) -> None:
        self.node = node
        self.facts = Facts()
        self.followed: set[int] = set()
        self.obstacle = "has no pruning rule"
        self._network = network
        self._ledger = ledger

    @property
    def label(self) -> str:
        """The layer's name and class, for messages."""
        return f"{self._network.name(self.node)!r} ({type(self.node.op).__name__})"

    @property
    def is_shared(self) -> bool:
        """Whether the network calls this layer more than once."""
        return self._network.is_shared(self.node)

    def input_shape(self, index: int = 0) -> tuple[Any, ...]:
        """The shape of an input, batch axis included."""
        return self._network.specs[self.node.inputs[index]].shape

    @property
    def output_shape(self) -> tuple[Any, ...]:
        """The shape of the output, batch axis included."""
        return self._network.specs[self.node.outputs[0]].shape

    def incoming(self, index: int = 0) -> Units | None:
        """The units on an input, if it has any."""
        return self._ledger.units.get(self.node.inputs[index])

    def outgoing(self) -> Units | None:
        """The units declared on the output so far, if any."""
        return self._ledger.units.get(self.node.outputs[0])

    def consume(self, axis: int, index: int = 0) -> Ids:
        """The units along an input's axis: locked ones, if it has none there."""
        shape, units = self.input_shape(index), self.incoming(index)
        if units is not None and units.axis == axis % len(shape):
            self.followed.add(index)
            return units.ids
        self.obstacle = "works along another axis"
        maker = self._network.makers.get(self.node.inputs[index])
        origin = repr(self._network.name(maker)) if maker else "a model input"
        ids = self._ledger.new(shape[axis])
        self.lock(ids, f"{self.label} ties them to the fixed width of {origin}")
        return ids

    def produce(self, axis: int, width: str) -> Ids:
        """New units along an output axis, counted by the config field `width`."""
        ids = self._ledger.new(self.output_shape[axis])
        self.facts.widths[width] = ids
        self.emit(axis, ids)
        return ids

    def emit(self, axis: int, ids: Ids) -> None:
        """States which units lie along an axis of the output."""
        axis %= len(self.output_shape)
        self._ledger.units[self.node.outputs[0]] = Units(axis, ids)

    def carry(self, role: Role, axis: int | None = None) -> None:
        """Passes the first input's units on, if they lie along `axis` (None: any)."""
        self.facts.role = role
        units = self.incoming()
        if units is None:
            return
        if axis is None or units.axis == axis % len(self.input_shape()):
            self.emit(units.axis if axis is None else axis, self.consume(units.axis))
        else:
            self.obstacle = "works along another axis"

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
        self._ledger.weights.setdefault(id(variable), Weight(variable, full, masked))
        for axis, ids in enumerate(full):
            if ids is not None:
                self.share((id(variable), axis), ids)

    def share(self, key: Hashable, ids: Ids) -> None:
        """Ties the units that every call gives with the same key."""
        self._ledger.claim(key, ids)

    def tie(self, first: Ids, second: Ids) -> None:
        """States that two runs of units must go together, one by one."""
        self._ledger.ties.append((first, second))

    def lock(self, ids: Ids, reason: str) -> None:
        """Keeps units from being removed."""
        self._ledger.locks.append((ids, reason))


def channel_axis(layer: keras.Layer) -> int:
    """The axis of the channels, for a layer with a `data_format`."""
    return 1 if layer.data_format == "channels_first" else -1
