"""From the units that stay in one model to a `Plan`, and back."""

import contextlib
import dataclasses
from collections.abc import Iterable

import numpy as np

from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.structure import Keep, Structure
from unitprune.graph.surgery.edits import Edits
from unitprune.graph.surgery.plan import Plan
from unitprune.utils import files

# Among a plan's places, layers that gain a bias have names that start with this.
_BIAS = "bias of "


def plan_of(structure: Structure, keep: Keep, added_biases: Iterable[str] = ()) -> Plan:
    """The plan that describes a `Keep`."""
    cut, added = structure.cut_groups(keep), tuple(added_biases)
    places: dict[str, tuple[int, ...]] = {group.name: group.place for group in cut}
    for number, node in enumerate(_products(structure) if added else ()):
        if (name := structure.network.name(node)) in added:
            places.setdefault(_BIAS + name, (number,))
    return Plan(
        {g.name: tuple(np.flatnonzero(keep[g.ids]).tolist()) for g in cut},
        {g.name: g.width for g in cut},
        added,
        places,
        _digest(structure, structure.keep_all()),
        _digest(structure, keep),
    )


def edits_of(structure: Structure, plan: Plan) -> Edits:
    """The edits that a plan describes. Refuses one for another model."""
    plan = _with_valid_places(structure, plan)
    return Edits(_keep_of(structure, plan), _biases_of(structure, plan))


def keep_of(structure: Structure, plan: Plan) -> Keep:
    """The `Keep` that a plan describes. Refuses one for another model."""
    return _keep_of(structure, _with_valid_places(structure, plan))


def _with_valid_places(structure: Structure, plan: Plan) -> Plan:
    """The plan, left to go by names if its places give another model than it says.

    Places count producers, so they move when a layer of the model gains a rule.
    """
    with contextlib.suppress(ValueError):
        if plan.after in (None, _digest(structure, _keep_of(structure, plan))):
            return plan
    return dataclasses.replace(plan, places={})


def _keep_of(structure: Structure, plan: Plan) -> Keep:
    keep, by_place = structure.keep_all(), {g.place: g for g in structure.groups}
    if plan.before not in (None, _digest(structure, keep)):
        raise ValueError(
            f"The plan is for another model: {structure.model.name!r} has other layers "
            "or widths than the one that it was made for. A plan applies to the model "
            "before pruning, and `Plan.then` joins those of several rounds."
        )
    for name, indices in plan.keep.items():
        placed = by_place.get(plan.places.get(name, ())) if plan.before else None  # type: ignore[arg-type]
        group = structure.unlocked(placed or structure.layer_units(name)[0][0])
        if group.width != plan.widths[name]:
            raise ValueError(
                f"The plan is for another model: it expects {plan.widths[name]} "
                f"units in {name!r}, which has {group.width}."
            )
        keep[group.ids] &= np.isin(np.arange(group.width), indices)
    return keep


def _biases_of(structure: Structure, plan: Plan) -> list[Node]:
    """The layers that a plan gives a bias, and that have none yet."""
    products, found = _products(structure), []
    for name in plan.added_biases:
        place = plan.places.get(_BIAS + name) if plan.before else None
        named = (n for n in products if structure.network.name(n) == name)
        found += products[place[0] : place[0] + 1] if place else list(named)
    return [node for node in found if structure.linear(node).bias is None]


def _products(structure: Structure) -> list[Node]:
    return [node for node in structure.every_node if structure.facts[node].linear]


def _digest(structure: Structure, keep: Keep) -> str:
    """Of the kinds of the layers with matrices, and the shapes of those."""
    shapes = (
        [type(node.layer).__name__, structure.kept_shape(variable, keep)]
        for node in structure.network.nodes
        for variable in structure.facts[node].variables
        or getattr(node.op, "weights", [])
        if len(variable.shape) > 1 and variable.name != "bias"
    )
    return files.digest(shapes)
