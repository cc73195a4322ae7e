"""A network's groups of units, and where in it each unit lies."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping

import keras
import numpy as np

from unitprune import checks
from unitprune.graph.flow import Facts, Ids, Linear, Role, Units, Weight
from unitprune.graph.network import Network, Node
from unitprune.graph.plan import Plan

# One bool for each unit id of a network: True for the units that stay.
Keep = np.ndarray


@dataclasses.dataclass(frozen=True)
class Group:
    """Units that go together, across all the layers that they are tied to.

    Attributes:
        name: Its first producer.
        width: The number of units.
        producers: The layers that make them.
        consumers: The layers that read them.
        locked: Why they cannot be removed, or None.
        inexact: Why zeroing them is not the same as removing them, or None.
        start: The id of its first unit.
    """

    name: str
    width: int
    producers: tuple[str, ...]
    consumers: tuple[str, ...]
    locked: str | None
    inexact: str | None
    start: int = dataclasses.field(repr=False)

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


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """Everything that the rules imply about a network.

    Attributes:
        network: The traced model.
        groups: In the order of their first producers, locked ones included.
        facts: What each node's rule declared.
        units: The units on each tensor that has any.
        weights: The declared variables, by their `id`.
        producers: The calls that make each group's units.
        consumers: The calls that read them.
        unit_count: The number of unit ids.
    """

    network: Network
    groups: tuple[Group, ...]
    facts: Mapping[Node, Facts]
    units: Mapping[int, Units]
    weights: Mapping[int, Weight]
    producers: Mapping[Group, list[Node]]
    consumers: Mapping[Group, list[Node]]
    unit_count: int

    @property
    def model(self) -> keras.Model:
        """The model."""
        return self.network.model

    @functools.cached_property
    def _owners(self) -> dict[int, Group]:
        return {i: g for g in self.groups for i in range(g.start, g.start + g.width)}

    def linear(self, node: Node) -> Linear:
        """The product of a producer or consumer."""
        linear = self.facts[node].linear
        if linear is None:
            raise TypeError(f"{node.path} is neither a producer nor a consumer.")
        return linear

    def input_ids(self, node: Node) -> Ids:
        """The units along the input axis of a producer's or consumer's kernel."""
        ids = self.weights[id(self.linear(node).kernel)].axes[-2]
        return np.asarray(ids)

    def producer_kernels(self, group: Group) -> list[tuple[keras.Variable, int]]:
        """The kernels that make a group's units, each with the axis of those."""
        kernels = (self.linear(node).kernel for node in self.producers[group])
        return list({id(kernel): (kernel, -1) for kernel in kernels}.values())

    def layer_units(self, name: str) -> tuple[Group, Ids]:
        """The unlocked group of a layer's output, and that output's unit ids."""
        node = self.network.find(name)
        units = self.units.get(node.outputs[0])
        group = None if units is None else self._owners.get(int(units.ids[0]))
        if units is None or group is None:
            reason = f"a {type(node.op).__name__} here has no units to remove"
        elif group.locked:
            reason = f"its units are locked, because {group.locked}"
        else:
            return group, units.ids
        free = checks.listing(g.name for g in self.groups if not g.locked) or "none"
        raise ValueError(f"Cannot prune {name!r}: {reason}. Prunable layers: {free}.")

    def maskable_group(self, name: str) -> Group:
        """The group of a layer's output, which must be one that can be masked."""
        group, _ = self.layer_units(name)
        if group.inexact:
            raise ValueError(
                f"Cannot mask {name!r}: {group.inexact}, so zeroing a unit is not "
                "the same as removing it. `remove_units` can cut this layer."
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

    def tap(self, consumer: Node) -> int:
        """The tensor where a consumer's units are measured: before any pooling."""
        return self.before_routing(consumer.inputs[0])

    def before_routing(self, tensor: int) -> int:
        """Goes back from a tensor through any pooling, padding and the like."""
        makers = self.network.makers
        while tensor in makers and self.facts[makers[tensor]].role is Role.ROUTING:
            tensor = makers[tensor].inputs[0]
        return tensor

    def taps(self, group: Group) -> list[int]:
        """The distinct taps of a group's consumers, in the consumers' order."""
        return list(dict.fromkeys(map(self.tap, self.consumers[group])))

    def consumers_of(self, groups: Iterable[Group]) -> list[Node]:
        """The calls that read any of these groups, in the network's order."""
        reading = {node for group in groups for node in self.consumers[group]}
        return [node for node in self.network.nodes if node in reading]

    def cut_groups(self, keep: Keep) -> list[Group]:
        """The groups that lose units under `keep`."""
        return [group for group in self.groups if not keep[group.ids].all()]

    def keep_all(self) -> Keep:
        """The `Keep` of the unpruned network."""
        return np.ones(self.unit_count, bool)

    def keep(self, plan: Plan) -> Keep:
        """The `Keep` that a plan describes."""
        keep = self.keep_all()
        for name, indices in plan.keep.items():
            group, _ = self.layer_units(name)
            if group.width != plan.widths[name]:
                raise ValueError(
                    f"The plan is for another model: it expects {plan.widths[name]} "
                    f"units in {name!r}, which has {group.width}."
                )
            keep[group.ids] &= np.isin(np.arange(group.width), indices)
        return keep

    def plan(self, keep: Keep, added_biases: Iterable[str] = ()) -> Plan:
        """The plan that describes a `Keep`."""
        cut = self.cut_groups(keep)
        return Plan(
            {g.name: tuple(np.flatnonzero(keep[g.ids]).tolist()) for g in cut},
            {g.name: g.width for g in cut},
            tuple(added_biases),
        )
