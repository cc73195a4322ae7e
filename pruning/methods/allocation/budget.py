"""What a budget in MACs, parameters or units allows each group."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from unitprune.graph.groups import costs
from unitprune.graph.groups.structure import Group, Structure
from unitprune.methods.allocation import allocator
from unitprune.utils import checks

_DEEP_ENOUGH, _VECTOR = 0.75, 8
# A refusal names the costliest layers that stay whole, down to this share.
_MOST_NAMED, _LEAST_NAMED = 3, 0.01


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


def _is_convolved(structure: Structure, group: Group) -> bool:
    return any(hasattr(node.op, "kernel_size") for node in structure.producers[group])


def _worthwhile(widths: np.ndarray) -> np.ndarray:
    """Without the slight cuts to an odd width, which make a convolution slower."""
    whole = widths[-1]
    return widths[
        (widths <= _DEEP_ENOUGH * whole) | (widths % _VECTOR == 0) | (widths == whole)
    ]


class Budget:
    """The widths that some groups may have, and what they cost.

    Args:
        structure: The model's structure.
        groups: The groups that may lose units.
        measure: "macs", "params" or "units".
        round_to: Widths are multiples of this. None chooses by a group's size.
        whole: What a share is a share of, if not the cost of `structure`.

    Attributes:
        widths: For each group, the widths that it may have, rising.
        preferred: Those to try first: for MACs, the ones that save time too.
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
        self._structure = structure
        self.measure, self.cost = measure, costs.by_width(structure, groups, measure)
        self.widths = [allocator.allowed_widths(g.width, round_to) for g in groups]
        self.preferred = self.widths
        if measure == "macs" and round_to is None:
            self.preferred = [
                _worthwhile(x) if _is_convolved(structure, group) else x
                for group, x in zip(groups, self.widths, strict=True)
            ]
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
                f"`keep_{self.measure}={share:g}` cannot be reached: {self._cause()} "
                "`print(unitprune.analyze(model))` shows what is locked."
            )
        return limit

    def _cause(self) -> str:
        if not self.widths:
            return (
                "the least is 1, since no group may lose units. "
                f"{self._whole_layers()}Exclude less, or give a layer that is in the "
                "way a rule with `unitprune.rule`."
            )
        return (
            f"the least is {self.least_share:g}, with all {len(self.widths)} prunable "
            f"group(s) at their narrowest. {self._whole_layers()}Raise the budget, "
            "exclude less, or lower `round_to`."
        )

    def _whole_layers(self) -> str:
        """Sentences on the layers that take much of the measure, and cannot shrink."""
        found = []
        for layer in costs.whole_layers(self._structure):
            amount = {"macs": layer.macs, "params": layer.params}.get(self.measure)
            # With no groups at all, such layers are the cause whatever they cost.
            share = amount / self._whole if amount and self._whole else 0
            if share >= _LEAST_NAMED or not self.widths:
                found.append((share, layer))
        found.sort(key=lambda pair: -pair[0])
        what = "MACs" if self.measure == "macs" else "parameters"
        sentences = [
            f"{layer} It has {share:.1%} of the {what}. " if share else f"{layer} "
            for share, layer in found[:_MOST_NAMED]
        ]
        if more := len(found[_MOST_NAMED:]):
            sentences.append(f"{more} more layer(s) stay whole. ")
        return "".join(sentences)
