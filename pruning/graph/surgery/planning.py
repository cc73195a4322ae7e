"""From the edits of one model to a `Plan`, and back."""

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups import blocks
from unitprune.graph.groups.blocks import Block
from unitprune.graph.groups.structure import Keep, Structure
from unitprune.graph.surgery import splits
from unitprune.graph.surgery.edits import Edits
from unitprune.graph.surgery.plan import Plan
from unitprune.graph.surgery.rebuilt import Rebuilt
from unitprune.utils import checks, files

# Among a plan's places, these start the names of what is no group.
_BIAS, _SPLIT, _BLOCK = "bias of ", "split of ", "block of "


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


def plan_of_rebuilt(rebuilt: Rebuilt, added_biases: Iterable[str] = ()) -> Plan:
    """The plan that describes all the edits of a rebuilt model."""
    structure, edits = rebuilt.original, rebuilt.edits
    plan = plan_of(structure, edits.keep, added_biases)
    if not edits.ranks and not edits.dropped:
        return plan
    products, places, ranks = _products(structure), dict(plan.places), {}
    for node, rank in edits.ranks.items():
        name = structure.network.name(node.host or node)
        ranks[name], places[_SPLIT + name] = rank, (products.index(node),)
    joins = [block.join for block in blocks.find_blocks(structure)]
    places.update((_BLOCK + x.name, (joins.index(x.join),)) for x in edits.dropped)
    return dataclasses.replace(
        plan,
        ranks=ranks,
        dropped=tuple(block.name for block in edits.dropped),
        places=places,
        after=_digest(rebuilt.structure, rebuilt.structure.keep_all()),
    )


def edits_of(structure: Structure, plan: Plan) -> Edits:
    """The edits of a plan's first round. Refuses a plan for another model."""
    plan = _with_valid_places(structure, plan)
    keep = _keep_of(structure, plan)
    dropped = _blocks_of(structure, plan)
    gone = {node for block in dropped for node in block.nodes}
    ranks = _ranks_of(structure, plan, keep)
    ranks = {n: rank for n, rank in ranks.items() if (n.host or n) not in gone}
    return Edits(keep, _biases_of(structure, plan), ranks, dropped)


def _placed(plan: Plan, key: str, listed: Sequence[Any]) -> Any:
    """The entry of a list that is at a plan's place, if the plan goes by places."""
    place = plan.places.get(key) if plan.before else None
    return listed[place[0]] if place and 0 <= place[0] < len(listed) else None


def _ranks_of(structure: Structure, plan: Plan, keep: Keep) -> dict[Node, int]:
    allowed = splits.splittable(structure) if plan.ranks else []
    by_name = {structure.network.name(node.host or node): node for node in allowed}
    found = {}
    for name, rank in plan.ranks.items():
        node = _placed(plan, _SPLIT + name, _products(structure)) or by_name.get(name)
        if node not in allowed:
            raise ValueError(checks.unknown("layer that can be split", name, by_name))
        most = splits.Split(structure, node).highest_rank(keep)
        if rank > most:
            raise ValueError(f"The rank of {name!r} can be at most {most}, got {rank}.")
        found[node] = rank
    return found


def _blocks_of(structure: Structure, plan: Plan) -> list[Block]:
    allowed = blocks.find_blocks(structure) if plan.dropped else []
    by_name, found = {block.name: block for block in allowed}, []
    for name in plan.dropped:
        if not (block := _placed(plan, _BLOCK + name, allowed) or by_name.get(name)):
            raise ValueError(checks.unknown("residual block", name, by_name))
        found.append(block)
    return found


def keep_of(structure: Structure, plan: Plan) -> Keep:
    """The `Keep` that a plan describes. Refuses one for another model."""
    return _keep_of(structure, _with_valid_places(structure, plan))


def _with_valid_places(structure: Structure, plan: Plan) -> Plan:
    """The plan, left to go by names if its places give another model than it says.

    Places count producers, so they move when a layer of the model gains a rule.
    """
    if plan.ranks or plan.dropped:  # Only a rebuild could tell what these give.
        return plan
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
    products, found = _products(structure), list[Node]()
    for name in plan.added_biases:
        placed = _placed(plan, _BIAS + name, products)
        named = (node for node in products if structure.network.name(node) == name)
        found += [placed] if placed else named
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
