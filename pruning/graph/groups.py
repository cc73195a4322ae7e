"""Runs the rules over a network, and joins the units that they tie."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from unitprune.graph import rules, trace
from unitprune.graph.examples import Examples
from unitprune.graph.flow import Facts, Flow, Ids, Ledger, Role, Units
from unitprune.graph.network import Entry, Network, Node
from unitprune.graph.structure import Group, Structure


def open_model(model: keras.Model, data: Any) -> tuple[Structure, Examples | None]:
    """The structure of a user's model, and their data, if any, ready to read."""
    examples = None if data is None else Examples(model, data)
    return find_groups(trace.trace(model, examples)), examples


def find_groups(network: Network) -> Structure:
    """Finds the groups of a network."""
    ledger = Ledger()
    flows = [_declare(network, ledger, node) for node in network.nodes]
    _lock_exposed(network, ledger, flows)
    _lock_sequence_masked(network, flows)
    made = {f.node: ids for f in flows for ids in f.facts.widths.values()}
    renamed, owner = _number_units(ledger, list(made.values()))

    def owners(ids: Ids) -> list[int]:
        return [index for index in np.unique(owner[ids]).tolist() if index >= 0]

    producers, consumers = collections.defaultdict(list), collections.defaultdict(list)
    locked: dict[int, str] = {}
    inexact: dict[int, str] = {}
    for flow in flows:
        if flow.node in made:
            producers[owners(made[flow.node])[0]].append(flow.node)
        if flow.facts.linear and 0 in flow.followed:
            for index in owners(ledger.units[flow.node.inputs[0]].ids):
                consumers[index].append(flow.node)
        if flow.facts.mixes:
            for index in owners(ledger.units[flow.node.outputs[0]].ids):
                inexact.setdefault(index, f"{flow.label} mixes the units")
    for ids, reason in ledger.locks:
        for index in owners(ids):
            locked.setdefault(index, reason)

    groups = []
    for index, nodes in producers.items():
        ids = np.unique(np.concatenate([renamed[made[node]] for node in nodes]))
        groups.append(
            Group(
                name=network.name(nodes[0]),
                width=len(ids),
                producers=_names(network, nodes),
                consumers=_names(network, consumers[index]),
                locked=locked.get(index),
                inexact=inexact.get(index),
                start=int(ids[0]),
            )
        )
    return Structure(
        network=network,
        groups=tuple(groups),
        facts={flow.node: _renamed(flow.facts, renamed) for flow in flows},
        units={t: Units(u.axis, renamed[u.ids]) for t, u in ledger.units.items()},
        weights={
            key: dataclasses.replace(
                w, axes=tuple(None if a is None else renamed[a] for a in w.axes)
            )
            for key, w in ledger.weights.items()
        },
        producers=dict(zip(groups, producers.values(), strict=True)),
        consumers={g: consumers[i] for g, i in zip(groups, producers, strict=True)},
        unit_count=int(renamed.max(initial=-1)) + 1,
    )


def _declare(network: Network, ledger: Ledger, node: Node) -> Flow:
    flow = Flow(network, ledger, node)
    if rule := rules.find_rule(node.op):
        rule(node.op, flow)
    for index in range(len(node.inputs)):
        units = flow.incoming(index)
        if units is not None and index not in flow.followed:
            flow.lock(units.ids, f"{flow.label} {flow.obstacle}")
    return flow


def _lock_exposed(network: Network, ledger: Ledger, flows: list[Flow]) -> None:
    """Locks the model's outputs, and weights that an unknown layer also uses."""
    for tensor in network.outputs:
        if tensor in ledger.units:
            ledger.locks.insert(
                0, (ledger.units[tensor].ids, "they are a model output")
            )
    for flow in flows:
        if flow.facts.role is Role.OPAQUE:
            for variable in getattr(flow.node.op, "weights", ()):
                weight = ledger.weights.get(id(variable))
                for ids in weight.axes if weight else ():
                    if ids is not None:
                        flow.lock(ids, f"{flow.label} shares their weights")


def _lock_sequence_masked(network: Network, flows: list[Flow]) -> None:
    """Locks the units of padded sequences.

    Keras hides their mask on the tensor, where it would be lost at a tap or a cache.
    """
    masked: set[int] = set()
    for flow in flows:
        op, tensor = flow.node.op, flow.node.outputs[0]
        starts = getattr(op, "mask_zero", False) or isinstance(op, keras.layers.Masking)
        carries = getattr(op, "supports_masking", isinstance(op, Entry))
        is_sequence = len(getattr(network.specs[tensor], "shape", ())) > 2
        if starts or (carries and is_sequence and masked & set(flow.node.inputs)):
            masked.add(tensor)
            if units := flow.outgoing():
                flow.lock(units.ids, f"{flow.label} works on a masked sequence")


def _components(count: int, pairs: list[tuple[Ids, Ids]]) -> np.ndarray:
    """Union-find over `count` ids: labels each with the first id of its set."""
    ends = np.concatenate([np.empty((2, 0), int), *map(np.stack, pairs)], axis=1)
    edges = scipy.sparse.coo_array(
        (np.ones(ends.shape[1], bool), tuple(ends)), shape=(count, count)
    )
    _, labels = scipy.sparse.csgraph.connected_components(edges, directed=False)
    return np.unique(labels, return_index=True)[1][labels]


def _number_units(ledger: Ledger, made: list[Ids]) -> tuple[np.ndarray, np.ndarray]:
    """Gives tied ids one number, and each group one run of numbers.

    Returns:
        For each declared id, its new number and a label of its group. The label
        is -1 for ids that no layer produces.
    """
    unit = _components(ledger.count, ledger.ties)
    siblings = [(ids[:-1], ids[1:]) for ids in made]
    group = _components(ledger.count, ledger.ties + siblings)
    group[~np.isin(group, [group[ids[0]] for ids in made])] = -1
    renamed = np.unique(group * ledger.count + unit, return_inverse=True)[1]
    return renamed, group


def _names(network: Network, nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(network.name, nodes)))


def _renamed(facts: Facts, renamed: np.ndarray) -> Facts:
    widths = {field: renamed[ids] for field, ids in facts.widths.items()}
    return dataclasses.replace(facts, widths=widths)
