"""A network's groups of units, and where in it each unit lies."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from unitprune.backend import sublayers
from unitprune.backend.tensors import Tensor
from unitprune.graph.execution.network import Network
from unitprune.graph.execution.nodes import Entry, Node, Piece
from unitprune.graph.groups import counting
from unitprune.graph.groups.facts import Cost, Facts, Role, Units, Weight
from unitprune.graph.groups.linear import Ids, Linear
from unitprune.utils import checks

# One bool for each unit id of a network: True for the units that stay.
Keep = np.ndarray


@dataclasses.dataclass(frozen=True)
class Group:
    """Units that go together, across all the layers that they are tied to.

    Attributes:
        name: Its first producer. If that makes other groups too, `layer#1` and so on.
        width: The number of units. One unit may be several channels.
        producers: The layers that make them.
        consumers: The layers that read them.
        locked: Why they cannot be removed, or None.
        inexact: Why zeroing them is not the same as removing them, or None.
        start: The id of its first unit.
        place: The number of its first producer, and which of its groups this is.
    """

    name: str
    width: int
    producers: tuple[str, ...]
    consumers: tuple[str, ...]
    locked: str | None
    inexact: str | None
    start: int = dataclasses.field(repr=False)
    place: tuple[int, int] = dataclasses.field(repr=False)

    def __hash__(self) -> int:
        return hash((self.name, self.start))

    @property
    def ids(self) -> slice:
        """Its place among the network's unit ids."""
        return slice(self.start, self.start + self.width)

    @property
    def maskable(self) -> bool:
        """Whether masks and automatic selection may take units from it."""
        return not self.locked and not self.inexact

    def holds(self, ids: Ids) -> np.ndarray:
        """Which of these unit ids are its own."""
        return (self.start <= ids) & (ids < self.start + self.width)

    def places(self, ids: Ids) -> np.ndarray:
        """Where its units lie among these ids, unit by unit."""
        found = np.flatnonzero(self.holds(ids))
        return found[np.argsort(ids[found], kind="stable")]


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """Everything that the rules imply about a network.

    Attributes:
        network: The traced model.
        groups: In the order of their first producers, locked ones included.
        facts: What each node's rule declared.
        inner: For each node, a node for every product deep inside it. Those have
            `facts` and can be consumers, but no outputs, and never run.
        units: The units on each tensor that has any.
        weights: The declared variables, by their `id`.
        producers: The calls that make each group's units.
        consumers: The products that read them.
        unit_count: The number of unit ids.
        renamed: For each id that a rule was given, the unit's id here.
    """

    network: Network
    groups: tuple[Group, ...]
    facts: Mapping[Node, Facts]
    inner: Mapping[Node, list[Node]]
    units: Mapping[int, Units]
    weights: Mapping[int, Weight]
    producers: Mapping[Group, list[Node]]
    consumers: Mapping[Group, list[Node]]
    unit_count: int
    renamed: np.ndarray

    @property
    def model(self) -> keras.Model:
        """The model."""
        return self.network.model

    @functools.cached_property
    def every_node(self) -> list[Node]:
        """The network's nodes, each after the products inside it."""
        return [
            each for node in self.network.nodes for each in (*self.inner[node], node)
        ]

    @functools.cached_property
    def costs(self) -> dict[Node, list[Cost] | None]:
        """The parts of each node's MACs for a batch. None if they cannot be known."""
        return {node: self._costs_of(node) for node in self.network.nodes}

    def _costs_of(self, node: Node) -> list[Cost] | None:
        """What the rule declares, and as a constant what else the backend finds."""
        facts = self.facts[node]
        if facts.open_size:
            return None
        declared = facts.macs or []
        if _is_fully_declared(node, facts):
            return declared
        counted = counting.call_macs(self.network, node)
        if counted is None:
            return facts.macs
        rest = counted - sum(cost.whole for cost in declared)
        return [*declared, Cost(rest, ())] if rest > 0 else declared

    @functools.cached_property
    def by_name(self) -> dict[str, Group]:
        """The groups by their names."""
        return {group.name: group for group in self.groups}

    @functools.cached_property
    def _owners(self) -> dict[int, Group]:
        return {i: g for g in self.groups for i in range(g.start, g.start + g.width)}

    def linear(self, node: Node) -> Linear:
        """The product of a consumer."""
        linear = self.facts[node].linear
        if linear is None:
            raise TypeError(f"{node.path} is no matrix product.")
        return linear

    def input_ids(self, node: Node) -> Ids:
        """The units along the input axis of a consumer's kernel."""
        return self.linear(node).inputs

    def producer_kernels(self, group: Group) -> list[tuple[keras.Variable, int]]:
        """The kernels that make a group's units, each with its output axis."""
        found = {}
        for node in self.producers[group]:
            for variable in self.facts[node].variables:
                weight = self.weights[id(variable)]
                axis = weight.output_axis
                if (
                    axis is not None
                    and group.holds(np.asarray(weight.axes[axis])).any()
                ):
                    found[id(variable)] = variable, axis
        return list(found.values())

    def read_blindly(self, node: Node) -> list[int]:
        """The inputs whose units a node's weights read, with no product declared."""
        facts = self.facts[node]
        if not facts.variables or facts.linear or facts.inner or facts.mixes:
            return []
        leaving = [self.units[t].ids for t in node.outputs if t in self.units]
        return [
            tensor
            for tensor in node.inputs
            if tensor in self.units
            and (
                facts.made
                or not any(self.units[tensor].ids[0] in ids for ids in leaving)
            )
        ]

    def layer_units(self, name: str) -> tuple[list[Group], Ids]:
        """The unlocked groups of a layer's output or of a group's name, and its ids."""
        if isinstance(name, str) and "#" in name and name in self.by_name:
            group = self.unlocked(self.by_name[name])
            return [group], np.arange(group.start, group.start + group.width)
        node = self.network.find(name)
        ids = self.named_ids(node)
        groups = self.groups_of(ids)
        if not groups:
            raise self._refusal(
                name, f"a {type(node.layer).__name__} here has no units to remove"
            )
        free = [group for group in groups if not group.locked]
        return free or [self.unlocked(groups[0], name)], ids

    def named_ids(self, node: Node) -> Ids:
        """The units that a layer's name stands for: its heads, or its output's."""
        named, units = self.facts[node].named, self.units.get(node.outputs[0])
        if named is not None:
            return named
        return units.ids if units else np.zeros(0, int)

    def groups_of(self, ids: Ids) -> list[Group]:
        """The groups that have any of these units."""
        return list(filter(None, dict.fromkeys(map(self._owners.get, ids.tolist()))))

    def unlocked(self, group: Group, name: str | None = None) -> Group:
        """The group, which must not be locked."""
        if group.locked:
            raise self._refusal(
                name or group.name, f"its units are locked, because {group.locked}"
            )
        return group

    def _refusal(self, name: str, reason: str) -> ValueError:
        free = checks.listing(g.name for g in self.groups if not g.locked) or "none"
        return ValueError(f"Cannot prune {name!r}: {reason}. Prunable layers: {free}.")

    def maskable_groups(self, name: str) -> list[Group]:
        """The groups of a layer's output, which must be ones that can be masked."""
        groups, _ = self.layer_units(name)
        if found := [group for group in groups if group.maskable]:
            return found
        raise ValueError(
            f"Cannot mask {name!r}: {groups[0].inexact}, so zeroing a unit is not the "
            "same as removing it. `remove_units` can cut this layer."
        )

    def maskable_group(self, name: str) -> Group:
        """The only group of a layer's output that can be masked."""
        group, *more = self.maskable_groups(name)
        if more:
            raise ValueError(
                f"The units of {name!r} are in several groups. Name one of them: "
                f"{checks.listing(each.name for each in (group, *more))}."
            )
        return group

    def is_residual(self, group: Group) -> bool:
        """Whether a group's units are a stream that several branches add to."""
        for node, facts in self.facts.items():
            if facts.role is Role.POINTWISE and facts.passes_shift:
                operands = filter(None, map(self.units.get, set(node.inputs)))
                if sum(group.holds(units.ids).any() for units in operands) > 1:
                    return True
        return False

    def norm_after(self, node: Node) -> Node | None:
        """The batch norm that alone reads a product's outputs, and reads no others."""
        reader = self.network.only_reader(node)
        if reader is None or self.network.is_shared(reader):
            return None
        facts = self.facts[reader]
        if facts.norm is None or facts.offset is None:
            return None
        rank = len(self.network.specs[reader.outputs[0]].shape)
        is_along_units = (facts.offset.axis - self.linear(node).axis) % rank == 0
        return reader if is_along_units else None

    def tap(self, consumer: Node) -> int:
        """The tensor where a consumer's units are measured: before any pooling."""
        return self.before_routing(consumer.inputs[0])

    def before_routing(self, tensor: int) -> int:
        """Goes back from a tensor through any pooling, padding and the like."""
        while maker := self.network.makers.get(tensor):
            if self.facts[maker].role is not Role.ROUTING or len(maker.inputs) > 1:
                break
            tensor = maker.inputs[0]
        return tensor

    def taps(self, group: Group) -> list[int]:
        """The distinct taps of a group's consumers, in the consumers' order."""
        return list(dict.fromkeys(map(self.tap, self.consumers[group])))

    def consumers_of(self, groups: Iterable[Group]) -> list[Node]:
        """The products that read any of these groups, in the network's order."""
        reading = {node for group in groups for node in self.consumers[group]}
        return [node for node in self.every_node if node in reading]

    def call_with(
        self,
        node: Node,
        xs: Sequence[Tensor],
        kernels: Mapping[Node, Tensor],
        shifts: Mapping[Node, Tensor],
    ) -> list[Tensor]:
        """Runs a node as if some products had other kernels and shifted biases."""
        if node in kernels or node in shifts:
            linear = self.linear(node)
            total = linear.add_bias(
                linear.apply(xs[0], kernels.get(node)), shifts.get(node)
            )
            return [self.finish(node, total, xs[0])]
        if self.facts[node].sums:
            return node(self._summed_inputs(node, xs, kernels))
        values: dict[int, tuple[Any, Tensor]] = {}
        for part in self.inner[node]:
            kernel, bias = self.linear(part).kernel, self.linear(part).bias
            if part in kernels:
                values[id(kernel.variable)] = (
                    kernel.variable,
                    kernel.write(keras.ops.convert_to_tensor(kernels[part])),
                )
            if part in shifts and bias is not None:
                _, before = values.get(id(bias.variable), (None, bias.variable.value))
                values[id(bias.variable)] = (
                    bias.variable,
                    before + bias.write(shifts[part]),
                )
        if not values:
            return node(xs)
        with keras.StatelessScope(list(values.values())):
            return node(xs)

    def _summed_inputs(
        self, node: Node, xs: Sequence[Tensor], kernels: Mapping[Node, Tensor]
    ) -> list[Tensor]:
        """The inputs of a sum with no weights, each through its product's kernel."""
        values = dict(zip(node.inputs, xs, strict=True))
        for part in self.inner[node]:
            if part in kernels:
                tensor = part.inputs[0]
                x = values[tensor]
                product = self.linear(part).apply(x, kernels[part])
                product = keras.ops.cast(product, x.dtype)
                values[tensor] = self.network.remask(tensor, product, x)
        return [values[tensor] for tensor in node.inputs]

    def finish(self, node: Node, total: Tensor, x: Tensor) -> Tensor:
        """A linear node's output for an input `x`, from its product plus its bias."""
        tensor = node.outputs[0]
        result = self.linear(node).activate(total, self.network.specs[tensor].dtype)
        keeps_mask = node.layer.supports_masking
        return self.network.remask(tensor, result, x) if keeps_mask else result

    def kept_shape(self, variable: keras.Variable, keep: Keep) -> list[int]:
        """A variable's shape, if only the units in `keep` stay."""
        weight = self.weights.get(id(variable))
        axes = weight.axes if weight else [None] * len(variable.shape)
        return [
            int(size if ids is None else np.count_nonzero(keep[ids]))
            for size, ids in zip(variable.shape, axes, strict=True)
        ]

    def cut_groups(self, keep: Keep) -> list[Group]:
        """The groups that lose units under `keep`."""
        return [group for group in self.groups if not keep[group.ids].all()]

    def keep_all(self) -> Keep:
        """The `Keep` of the unpruned network."""
        return np.ones(self.unit_count, bool)


def _is_fully_declared(node: Node, facts: Facts) -> bool:
    """Whether a rule of ours followed a stock layer, and knows all its matrices."""
    is_ours = isinstance(node.op, Piece | Entry)
    if not is_ours and not sublayers.is_stock(sublayers.stock_class(node.op)):
        return False
    if facts.role is Role.OPAQUE:
        return facts.macs is not None
    # An activation can be a layer with weights.
    declared = set(map(id, facts.variables))
    weights = getattr(node.op, "weights", ())
    return all(id(w) in declared or len(w.shape) < 2 for w in weights)
