"""Runs the rules over a network, and joins the units that they tie."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np

from unitprune.backend import sublayers
from unitprune.graph.execution.network import Network
from unitprune.graph.execution.nodes import Node, Ref
from unitprune.graph.groups import counting, numbering, rules
from unitprune.graph.groups.call import label
from unitprune.graph.groups.facts import Cost, Facts, Role, Units, UnitTable
from unitprune.graph.groups.flow import Flow
from unitprune.graph.groups.linear import Ids, Linear
from unitprune.graph.groups.structure import Group, Structure
from unitprune.graph.tracing import tracer
from unitprune.inputs.examples import Examples


def open_model(model: keras.Model, data: Any) -> tuple[Structure, Examples | None]:
    """The structure of a user's model, and their data, if any, ready to read."""
    examples = None if data is None else Examples(model, data)
    return find_groups(tracer.trace(model, examples)), examples


def find_groups(network: Network) -> Structure:
    """Finds the groups of a network."""
    _refuse_quantised(network.model)
    network = counting.with_sizes(network)
    table = UnitTable()
    for node in network.nodes:
        _run_rule(network, table, node)
    _stop_shifts_without_batch(table)
    _lock_outputs(network, table)
    _lock_undeclared_weights(network, table)
    renamed, starts = numbering.number_units(table)
    locks = [(renamed[ids], reason) for ids, reason in table.locks]
    return _with_groups(_without_groups(network, table, renamed), starts, locks)


def _without_groups(
    network: Network, table: UnitTable, renamed: np.ndarray
) -> Structure:
    """All that the rules declared, with the units' final ids."""
    # An array that several declarations hold stays one array.
    cache: dict[int, Ids] = {}

    def rename(ids: Ids) -> Ids:
        if id(ids) not in cache:
            cache[id(ids)] = renamed[ids]
        return cache[id(ids)]

    facts = {node: _renamed(each, rename) for node, each in table.facts.items()}
    units = {t: Units(u.axis, rename(u.ids)) for t, u in table.units.items()}
    inner = {}
    for node in network.nodes:
        inner[node] = [
            Node(node.op, node.scope, ((Ref(tensor),), {}), (), host=node)
            for tensor, _ in facts[node].inner
        ]
        for part, (_, linear) in zip(inner[node], facts[node].inner, strict=True):
            facts[part] = Facts(Role.LINEAR, linear, activation="linear")
    weights = {
        key: dataclasses.replace(
            w, axes=tuple(None if a is None else rename(a) for a in w.axes)
        )
        for key, w in table.weights.items()
    }
    count = int(renamed.max(initial=-1)) + 1
    return Structure(network, (), facts, inner, units, weights, {}, {}, count, renamed)


def _refuse_quantised(model: keras.Model) -> None:
    for path, layer in sublayers.walk(model):
        if getattr(layer, "quantization_mode", None) and sublayers.own_weights(layer):
            raise ValueError(
                f"Layer {'/'.join(path)!r} is quantised ({layer.quantization_mode}), "
                "so its weights cannot be cut. Prune the float model, then quantise "
                "that."
            )


def _run_rule(network: Network, table: UnitTable, node: Node) -> None:
    """Runs a node's rule, and locks the units that it does not follow."""
    flow = Flow(network, table, node)
    if rule := rules.find_rule(node.op):
        rule(node.op, flow)
    elif reason := network.reasons.get(id(node.op)):
        flow.obstacle(
            f"{reason}. Move that part into a layer of its own, or register a rule "
            "with `unitprune.rule`"
        )
    else:
        rules.pixel_shuffle.recognize(node.op, flow)
    facts = table.facts[node]
    if facts.role is Role.OPAQUE and facts.variables:
        facts.role = Role.OTHER
    for tensor in node.inputs:
        if tensor in table.units and tensor not in facts.followed:
            flow.lock(table.units[tensor].ids, f"{flow.label} {facts.obstacle}")


def _stop_shifts_without_batch(table: UnitTable) -> None:
    """A repair cannot take rows of a tensor that all examples share."""
    shared: set[int] = set()
    for node, facts in table.facts.items():
        if shared.intersection(node.inputs):
            facts.passes_shift = False
        if facts.drops_batch or shared.issuperset(node.inputs):
            shared.update(node.outputs)


def _lock_outputs(network: Network, table: UnitTable) -> None:
    for tensor in network.outputs:
        if tensor in table.units:
            # A group shows the first of its reasons.
            table.locks.insert(0, (table.units[tensor].ids, "they are a model output"))


def _lock_undeclared_weights(network: Network, table: UnitTable) -> None:
    """Locks the units of a weight that another layer holds without declaring it."""
    for node, facts in table.facts.items():
        declared = set(map(id, facts.variables))
        for variable in getattr(node.op, "weights", ()):
            if id(variable) in declared or id(variable) not in table.weights:
                continue
            reason = f"{label(network, node)} shares their weights"
            axes = table.weights[id(variable)].axes
            table.locks += [(ids, reason) for ids in axes if ids is not None]


def _with_groups(
    structure: Structure, starts: np.ndarray, locks: Sequence[tuple[Ids, str]]
) -> Structure:
    """Adds a group for each range of ids in `starts` that some layer produces."""
    network, facts = structure.network, structure.facts
    owner = np.arange(len(starts) - 1).repeat(np.diff(starts))

    def by_group(pairs: Iterable[tuple[Ids, Any]]) -> dict[int, list[Any]]:
        """For each group's index, the values that come with any of its units."""
        found = collections.defaultdict(list)
        for ids, value in pairs:
            for index in dict.fromkeys(owner[ids].tolist()):
                found[index].append(value)
        return found

    producers = by_group((ids, n) for n in network.nodes for ids in facts[n].made)
    consumers = by_group(
        (structure.input_ids(each), each)
        for node in network.nodes
        for each in (node, *structure.inner[node])
        if facts[each].linear and each.inputs[0] in structure.units
    )
    inexact = by_group(pair for n in network.nodes for pair in _inexact(structure, n))
    locked = by_group(locks)
    groups = {}
    for index, (name, place) in _identities(structure, producers).items():
        if not consumers[index] and not locked[index]:
            inexact[index].append("no layer reads them")
        groups[index] = Group(
            name=name,
            width=int(starts[index + 1] - starts[index]),
            producers=_names(network, producers[index]),
            consumers=_names(network, consumers[index]),
            locked=next(iter(locked[index]), None),
            inexact=next(iter(inexact[index]), None),
            start=int(starts[index]),
            place=place,
        )
    return dataclasses.replace(
        structure,
        groups=tuple(groups.values()),
        producers={g: list(dict.fromkeys(producers[i])) for i, g in groups.items()},
        consumers={g: consumers[i] for i, g in groups.items()},
    )


def _inexact(structure: Structure, node: Node) -> Iterable[tuple[Ids, str]]:
    """The units for which zeroing is not known to be removal here, with the reason."""
    facts, units = structure.facts[node], structure.units
    layer = label(structure.network, node)
    if facts.mixes:
        tensor = next(
            t for t in (*facts.sums, *node.outputs, *node.inputs) if t in units
        )
        yield units[tensor].ids, f"{layer} mixes the units"
    for tensor in structure.read_blindly(node):
        yield units[tensor].ids, f"{layer} has a rule with no `flow.product`"


def _identities(
    structure: Structure, producers: dict[int, list[Node]]
) -> dict[int, tuple[str, tuple[int, int]]]:
    """For each group's index, its `name` and its `place`."""
    network = structure.network
    making = [node for node in network.nodes if structure.facts[node].made]
    numbers = {node: number for number, node in enumerate(making)}
    group_counts = collections.Counter(
        node for nodes in producers.values() for node in set(nodes)
    )
    seen = collections.Counter[Node]()
    taken = set()
    found = {}
    for index, nodes in producers.items():
        first = nodes[0]
        seen[first] += 1
        # Only a layer that produces no other group can lend its name.
        names = (network.name(node) for node in nodes if group_counts[node] == 1)
        name = next((name for name in names if name not in taken), None)
        suffix = seen[first]
        while name is None or name in taken:
            name = f"{network.name(first)}#{suffix}"
            suffix += 1
        taken.add(name)
        found[index] = name, (numbers[first], seen[first] - 1)
    return found


def _names(network: Network, nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(network.name, nodes)))


def _renamed(facts: Facts, rename: Callable[[Ids], Ids]) -> Facts:
    def product(linear: Linear) -> Linear:
        return dataclasses.replace(
            linear, inputs=rename(linear.inputs), outputs=rename(linear.outputs)
        )

    return dataclasses.replace(
        facts,
        linear=facts.linear and product(facts.linear),
        inner=[(tensor, product(linear)) for tensor, linear in facts.inner],
        made=list(map(rename, facts.made)),
        named=None if facts.named is None else rename(facts.named),
        macs=facts.macs
        and [Cost(x.whole, tuple(map(rename, x.factors))) for x in facts.macs],
    )
