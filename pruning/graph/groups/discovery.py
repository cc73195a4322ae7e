"""Runs the rules over a network, and joins the units that they tie."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from unitprune.backend import sublayers
from unitprune.graph.execution.network import Network
from unitprune.graph.execution.nodes import Node, Ref
from unitprune.graph.groups import counting, rules
from unitprune.graph.groups.flow import Cost, Facts, Flow, Role, Units, UnitTable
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
    unit_table = UnitTable()
    flows = [_declare(network, unit_table, node) for node in network.nodes]
    _lock_exposed(network, unit_table, flows)
    renamed, starts = _number_units(unit_table, flows)
    cache: dict[int, Ids] = {}

    def rename(ids: Ids) -> Ids:
        if id(ids) not in cache:
            cache[id(ids)] = renamed[ids]
        return cache[id(ids)]

    facts = {flow.node: _renamed(flow.facts, rename) for flow in flows}
    units = {t: Units(u.axis, rename(u.ids)) for t, u in unit_table.units.items()}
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
        for key, w in unit_table.weights.items()
    }
    count = int(renamed.max(initial=-1)) + 1
    bare = Structure(network, (), facts, inner, units, weights, {}, {}, count, renamed)
    locks = [(rename(ids), reason) for ids, reason in unit_table.locks]
    return _with_groups(bare, starts, locks)


def _refuse_quantised(model: keras.Model) -> None:
    for path, layer in sublayers.walk(model):
        if getattr(layer, "quantization_mode", None) and sublayers.own_weights(layer):
            raise ValueError(
                f"Layer {'/'.join(path)!r} is quantised ({layer.quantization_mode}), "
                "so its weights cannot be cut. Prune the float model, then quantise "
                "that."
            )


def _declare(network: Network, unit_table: UnitTable, node: Node) -> Flow:
    flow = Flow(network, unit_table, node)
    if rule := rules.find_rule(node.op):
        rule(node.op, flow)
    elif reason := network.reasons.get(id(node.op)):
        flow.obstacle = (
            f"{reason}. Move that part into a layer of its own, or register a rule "
            "with `unitprune.rule`"
        )
    flow.facts.obstacle = flow.obstacle
    if flow.facts.role is Role.OPAQUE and flow.facts.variables:
        flow.facts.role = Role.OTHER
    for tensor in node.inputs:
        if tensor in unit_table.units and tensor not in flow.followed:
            flow.lock(unit_table.units[tensor].ids, f"{flow.label} {flow.obstacle}")
    return flow


def _lock_exposed(network: Network, unit_table: UnitTable, flows: list[Flow]) -> None:
    """Locks the model's outputs, and weights that a layer holds undeclared."""
    for tensor in network.outputs:
        if tensor in unit_table.units:
            unit_table.locks.insert(
                0, (unit_table.units[tensor].ids, "they are a model output")
            )
    for flow in flows:
        declared = set(map(id, flow.facts.variables))
        for variable in getattr(flow.node.op, "weights", ()):
            weight = (
                None
                if id(variable) in declared
                else unit_table.weights.get(id(variable))
            )
            for ids in weight.axes if weight else ():
                if ids is not None:
                    flow.lock(ids, f"{flow.label} shares their weights")


def _number_units(
    unit_table: UnitTable, flows: list[Flow]
) -> tuple[np.ndarray, np.ndarray]:
    """Gives tied ids one number, and each group one run of numbers.

    Units are in one group if each tensor and weight has them equally often. So a
    slice, or a sum with a concatenation, divides a layer's units into several.

    Returns:
        The new number of each declared id, and where each run starts, with its end.
    """
    ends = np.concatenate(
        [np.empty((2, 0), int), *map(np.stack, unit_table.ties)], axis=1
    )
    edges = scipy.sparse.coo_array(
        (np.ones(ends.shape[1], bool), tuple(ends)),
        shape=(unit_table.count, unit_table.count),
    )
    _, labels = scipy.sparse.csgraph.connected_components(edges, directed=False)
    unit = np.unique(labels, return_index=True)[1][labels]
    runs = [
        *(ids for flow in flows for ids in flow.facts.made),
        *(units.ids for units in unit_table.units.values()),
        *(
            ids
            for weight in unit_table.weights.values()
            for ids in weight.axes
            if ids is not None
        ),
        *(ids for ids, _ in unit_table.locks),
    ]
    rng, marks = np.random.default_rng(0), np.zeros(unit_table.count, np.uint64)
    for ids in {id(ids): ids for ids in runs}.values():
        np.add.at(marks, unit[ids], rng.integers(2**63, dtype=np.uint64))
    _, firsts, kinds = np.unique(marks[unit], return_index=True, return_inverse=True)
    keys, renamed = np.unique(
        firsts[kinds] * unit_table.count + unit, return_inverse=True
    )
    starts = np.unique(keys // max(1, unit_table.count), return_index=True)[1]
    return renamed, np.append(starts, len(keys))


def _with_groups(
    bare: Structure, starts: np.ndarray, locks: Sequence[tuple[Ids, str]]
) -> Structure:
    network, owner = bare.network, np.arange(len(starts) - 1).repeat(np.diff(starts))

    def owners(ids: Ids) -> list[int]:
        return list(dict.fromkeys(owner[ids].tolist()))

    producers, consumers = collections.defaultdict(list), collections.defaultdict(list)
    locked, inexact = dict[int, str](), dict[int, str]()
    for node in network.nodes:
        for ids in bare.facts[node].made:
            for index in owners(ids):
                producers[index].append(node)
        for each in (node, *bare.inner[node]):
            linear = bare.facts[each].linear
            for index in (
                owners(linear.inputs) if linear and each.inputs[0] in bare.units else ()
            ):
                consumers[index].append(each)
        for ids, reason in _inexact(bare, node):
            for index in owners(ids):
                inexact.setdefault(
                    index,
                    f"{network.name(node)!r} ({type(node.layer).__name__}) {reason}",
                )
    for ids, reason in locks:
        for index in owners(ids):
            locked.setdefault(index, reason)
    groups = [
        Group(
            name=name,
            width=int(starts[index + 1] - starts[index]),
            producers=_names(network, producers[index]),
            consumers=_names(network, consumers[index]),
            locked=locked.get(index),
            inexact=inexact.get(
                index,
                None if consumers[index] or index in locked else "no layer reads them",
            ),
            start=int(starts[index]),
            place=place,
        )
        for index, (name, place) in _identities(bare, producers).items()
    ]
    return dataclasses.replace(
        bare,
        groups=tuple(groups),
        producers={
            g: list(dict.fromkeys(producers[i]))
            for g, i in zip(groups, producers, strict=True)
        },
        consumers={g: consumers[i] for g, i in zip(groups, producers, strict=True)},
    )


def _inexact(structure: Structure, node: Node) -> Iterable[tuple[Ids, str]]:
    """The units for which zeroing is not known to be removal here, with the reason."""
    facts, units = structure.facts[node], structure.units
    if facts.mixes:
        yield (
            (units.get(node.outputs[0]) or units[node.inputs[0]]).ids,
            "mixes the units",
        )
    for tensor in structure.read_blindly(node):
        yield units[tensor].ids, "has a rule with no `flow.product`"


def _identities(
    structure: Structure, producers: dict[int, list[Node]]
) -> dict[int, tuple[str, tuple[int, int]]]:
    """Each group's name, and its place: which producer's it is, and which of those."""
    network = structure.network
    making = [node for node in network.nodes if structure.facts[node].made]
    numbers = {node: number for number, node in enumerate(making)}
    made = collections.Counter(
        node for nodes in producers.values() for node in set(nodes)
    )
    seen, taken, found = collections.Counter[Node](), set(), {}
    for index, nodes in producers.items():
        seen[nodes[0]] += 1
        # Only a layer that makes nothing else can lend its name.
        names = (network.name(node) for node in nodes if made[node] == 1)
        name = next((name for name in names if name not in taken), None)
        number = seen[nodes[0]]
        while name is None or name in taken:
            name, number = f"{network.name(nodes[0])}#{number}", number + 1
        taken.add(name)
        found[index] = name, (numbers[nodes[0]], seen[nodes[0]] - 1)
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
