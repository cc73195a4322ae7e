"""What the rules have declared: about each call, and about the network's units."""

import dataclasses
import enum
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import keras
import numpy as np

from unitprune.backend.tensors import Tensor
from unitprune.graph.execution.nodes import Arguments, Node
from unitprune.graph.groups.linear import Ids, Linear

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

    `masked` is False for statistics, which a mask leaves alone. `output_axis` is
    the axis of the units that it produces, if it is a producer's kernel.
    """

    variable: keras.Variable
    axes: tuple[Ids | None, ...]
    masked: bool
    output_axis: int | None = None

    @property
    def carrier(self) -> Ids | None:
        """The units along its last axis that has any."""
        return next((ids for ids in reversed(self.axes) if ids is not None), None)


class Cost(NamedTuple):
    """A count, `whole`, that is proportional to the kept share of each factor."""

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
    """What a node does to the units that reach it.

    Attributes:
        OPAQUE: Nothing is known, so they are locked.
        LINEAR: Consumes them and produces new ones.
        POINTWISE: Changes each value on its own: an activation, batch norm or a sum.
        ROUTING: Pools, pads or moves values, and keeps zero at zero.
        OTHER: Anything else that a rule follows.
    """

    OPAQUE = "opaque"
    LINEAR = "linear"
    POINTWISE = "pointwise"
    ROUTING = "routing"
    OTHER = "other"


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
        rewrite: Gives the call's arguments from the units that stay.
        activation: The name of the activation that it ends with, if any.
        mixes: Whether it mixes the units, as softmax does.
        reference: If it mixes and has weights, its output for an input and the
            mask of the units that stay.
        passes_shift: Whether a constant added to an input adds to the output.
        takes_max: Whether it is max pooling.
        multiplies: Whether it multiplies its inputs, value by value.
        sums: The inputs whose units it adds up, with no weights.
        drops_batch: Whether it reduces over the batch.
        offset: Its bias or mean, which can take up a constant.
        norm: Its variables, if it is batch norm.
        macs: Its multiply-accumulates for a batch. None: not declared.
        open_size: Whether they depend on a size that only the data tells.
        followed: The inputs whose units it consumes or passes on.
        obstacle: Why the units on its other inputs are locked.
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
    multiplies: bool = False
    sums: tuple[int, ...] = ()
    drops_batch: bool = False
    offset: Offset | None = None
    norm: Norm | None = None
    macs: list[Cost] | None = None
    open_size: bool = False
    followed: set[int] = dataclasses.field(default_factory=set)
    obstacle: str = "has no pruning rule (`unitprune.rule` adds one)"


class UnitTable:
    """All that the rules have declared about a network so far.

    Attributes:
        count: The number of unit ids.
        facts: Those of each node whose rule has run, or is running.
        units: The units on each tensor that has any.
        weights: The declared variables, by their `id`.
        ties: Pairs of equally long arrays of ids, which go together one by one.
        locks: Ids that must stay, with the reason.
    """

    def __init__(self) -> None:
        self.count = 0
        self.facts: dict[Node, Facts] = {}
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
