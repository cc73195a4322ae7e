"""What a budget in MACs, parameters or units allows each group."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from unitprune import checks
from unitprune.graph import costs
from unitprune.graph.structure import Group, Structure
from unitprune.methods import allocation


def free_groups(
    structure: Structure, exclude: str | Iterable[str] | None, inexact: bool = False
) -> list[Group]:
    """The groups that may lose units. `exclude` names layers, or nested models."""
    network, spared = structure.network, ~structure.keep_all()
    for name in [exclude] if isinstance(exclude, str) else exclude or ():
        if "#" in name and name in structure.by_name:
            spared[structure.by_name[name].ids] = True
            continue
        inside = [
            n
            for n in network.nodes
            if f"/{name}/" in f"/{n.path}" and n.op.name != name
        ]
        for node in (
            [n for n in inside if structure.facts[n].made]
            if inside
            else [network.find(name)]
        ):
            for ids in (structure.named_ids(node), *structure.facts[node].made):
                spared[ids] = True
    allowed = (
        g
        for g in structure.groups
        if g.maskable or (inexact and not g.locked and structure.consumers[g])
    )
    groups = [group for group in allowed if not spared[group.ids].any()]
    return [group for group in groups if group.width > 1]


def read_shares(name: str, value: Any) -> list[float]:
    """Checks one share that stays, or a list of them."""
    shares = (
        list(value)
        if isinstance(value, Iterable) and not isinstance(value, str)
        else [value]
    )
    for share in shares or [value]:
        checks.shares(**{name: share})
    return [float(share) for share in shares]


class Budget:
    """The widths that some groups may have, and what they cost.

    Args:
        structure: The model's structure.
        groups: The groups that may lose units.
        measure: "macs", "params" or "units".
        round_to: Widths are multiples of this. None chooses by a group's size.
        whole: What a share is a share of, if not the cost of `structure`.
    """

    def __init__(
        self,
        structure: Structure,
        groups: Sequence[Group],
        measure: str,
        round_to: int | None,
        whole: float | None = None,
    ) -> None:
        checks.optional_integers(1, round_to=round_to)
        self.measure, self.cost = measure, costs.by_width(structure, groups, measure)
        self.widths = [allocation.allowed_widths(g.width, round_to) for g in groups]
        self._whole = whole or self.cost(np.array([group.width for group in groups]))
        self._least = self.cost(np.array([each[0] for each in self.widths]))

    @property
    def least_share(self) -> float:
        """The smallest share that can be reached, rounded up."""
        return (
            math.ceil(1e4 * self._least / self._whole - 1e-6) / 1e4
            if self._whole
            else 1
        )

    def limit(self, share: float) -> float:
        """The cost that a share allows. Refuses one that cannot be reached."""
        # Costs are whole numbers, give or take rounding.
        limit = math.floor(share * round(self._whole) + 1e-6) + 0.5
        if limit < self._least or not self._whole:
            raise ValueError(
                f"`keep_{self.measure}={share:g}` cannot be reached: the least is "
                f"{self.least_share:g}, with all {len(self.widths)} prunable group(s) "
                "at their narrowest. Raise the budget, exclude less, or lower "
                "`round_to`. `print(unitprune.analyze(model))` shows what is locked."
            )
        return limit
