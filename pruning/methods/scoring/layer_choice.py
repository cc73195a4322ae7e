"""Which layers a list, a name or a token such as `midconv` stands for."""

from collections.abc import Iterable, Sequence
from typing import Any

from unitprune.graph.groups.structure import Group, Structure
from unitprune.utils.names import listed

Layers = str | Sequence[str]

# Each token's kind of layer, and its place among `count` prunable ones.
_TOKENS = {
    "firstconv": ("conv", lambda count: 0),
    "midconv": ("conv", lambda count: (count - 1) // 2),
    "lastconv": ("conv", lambda count: count - 1),
    "firstdense": ("dense", lambda count: 0),
}


def layers_of_kind(structure: Structure, kind: str) -> list[str]:
    """The "conv" or "dense" layers that can be masked, in the network's order."""
    free = {n for g in structure.groups if g.maskable for n in structure.producers[g]}
    network = structure.network
    nodes = [
        n
        for n in network.nodes
        if n in free and getattr(structure.facts[n].linear, "kind", None) == kind
    ]
    return list(dict.fromkeys(map(network.name, nodes)))


def choose_layers(structure: Structure, layers: Layers) -> dict[str, Group]:
    """The layers' names, in order, each with a group that can be masked.

    A layer with several groups gives the names of those.
    """
    if not isinstance(layers, str):
        names = list(layers) if isinstance(layers, Sequence) else []
    elif layers == "all":
        names = [group.name for group in structure.groups if group.maskable]
    elif layers in _TOKENS:
        kind, place = _TOKENS[layers]
        names = layers_of_kind(structure, kind)
        names = names and [names[place(len(names))]]
    else:
        names = [layers]
    if not names:
        raise ValueError(
            f"{layers!r} names no layer that can be pruned. Give a layer's name, a "
            f"list of names, or one of all, {', '.join(_TOKENS)}. "
            "`print(unitprune.analyze(model))` shows the layers."
        )
    found = {}
    for name in names:
        groups = structure.maskable_groups(name)
        found.update(
            {name: groups[0]} if len(groups) == 1 else {g.name: g for g in groups}
        )
    return found


def free_groups(
    structure: Structure, exclude: str | Iterable[str] | None, inexact: bool = False
) -> list[Group]:
    """The groups that may lose units. `exclude` names layers, or nested models."""
    excluded = ~structure.keep_all()
    for name in listed(exclude):
        for ids in _units_named(structure, name):
            excluded[ids] = True
    return [
        group
        for group in structure.groups
        if group.maskable
        or (inexact and not group.locked and structure.consumers[group])
        if group.width > 1 and not excluded[group.ids].any()
    ]


def _units_named(structure: Structure, name: str) -> list[Any]:
    """The ids of a group's units, a layer's, or those made in a nested model."""
    if "#" in name and name in structure.by_name:
        return [structure.by_name[name].ids]
    if inside := structure.network.inside(name):
        nodes = [node for node in inside if structure.facts[node].made]
    else:
        nodes = [structure.network.find(name)]
    return [
        ids
        for node in nodes
        for ids in (structure.named_ids(node), *structure.facts[node].made)
    ]
