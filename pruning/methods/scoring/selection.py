"""From scores to the units that go."""

import math
from collections.abc import Mapping

import numpy as np

from unitprune.graph.groups.structure import Group, Keep


def count_for(fraction: float, width: int) -> int:
    """How many of `width` units a fraction is, rounded down."""
    # Without the guard, 0.29 of 100 would be 28.
    return math.floor(width * fraction + 1e-9)


def require_survivor(group: Group, count: int) -> None:
    """Refuses a count that would empty the group."""
    if count >= group.width:
        raise ValueError(
            f"Cannot prune {count} of the {group.width} units in {group.name!r}: at "
            f"least one must stay, so the most is {group.width - 1}."
        )


def ranking(scores: np.ndarray, live: np.ndarray) -> np.ndarray:
    """The live units in the order in which they go. Of equals, the last is first."""
    units = np.flatnonzero(live)[::-1]
    return units[np.argsort(scores[units], kind="stable")]


def without_lowest(keep: Keep, group: Group, scores: np.ndarray, total: int) -> Keep:
    """A copy of `keep` in which the group has lost at least `total` units in all."""
    require_survivor(group, total)
    live = keep[group.ids]
    more = max(total - int((~live).sum()), 0)
    result = keep.copy()
    result[group.start + ranking(scores, live)[:more]] = False
    return result


def lowest_overall(
    keep: Keep,
    scores: Mapping[Group, np.ndarray],
    baselines: Mapping[Group, float],
    normalized: bool,
) -> tuple[Group, int]:
    """The one unit with the lowest score. Of equals, the earlier group's goes.

    Args:
        keep: The units that are still there.
        scores: For each group that competes.
        baselines: Subtracted from a group's scores, after normalising.
        normalized: Whether to divide a group's live scores by their L2 norm.
    """
    candidates = []
    for group, values in scores.items():
        order = ranking(values, keep[group.ids])
        length = np.linalg.norm(values[order]) if normalized else 0
        lowest = values[order[0]] / (length or 1) - baselines.get(group, 0)
        candidates.append((lowest, group, int(order[0])))
    return min(candidates, key=lambda candidate: candidate[0])[1:]
