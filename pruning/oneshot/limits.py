"""What `prune()` must keep to besides its one budget: bytes, and layers' widths."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from unitprune.conversion import footprint
from unitprune.graph.groups.structure import Group, Structure
from unitprune.graph.surgery.edits import Edits
from unitprune.methods.allocation import decisions
from unitprune.methods.allocation.decisions import UNSPLIT, Candidates, Cap, Decision
from unitprune.methods.allocation.device import Bytes
from unitprune.utils import checks


@dataclasses.dataclass(frozen=True)
class Limits:
    """`prune`'s arguments: `max_flash` with `max_ram`, `max_width` and `memory`."""

    device: Bytes | None
    widths: Any
    memory: bool

    def __post_init__(self) -> None:
        checks.booleans(memory=self.memory)
        if self.memory:
            footprint.require_converter()
        if not isinstance(self.widths, Mapping | None):
            raise ValueError(
                "`max_width` must map layers' names to widths, like {'conv_1': 8}. Got "
                f"{self.widths!r}."
            )
        for name, width in (self.widths or {}).items():
            checks.integers(1, **{f"max_width[{name!r}]": width})

    @property
    def asked(self) -> str:
        """The limits in words. Empty if there are none."""
        sizes = zip(self.device or (), ("flash", "RAM"), strict=False)
        parts = [f"{x:,.0f} bytes of {what}" for x, what in sizes if math.isfinite(x)]
        parts += [f"{x} units in {name}" for name, x in (self.widths or {}).items()]
        return f"at most {' and '.join(parts)}" if parts else ""

    def width_cap(self, structure: Structure, candidates: Candidates) -> Cap:
        """What `max_width` leaves of a decision. Refuses layers that cannot obey."""
        most: dict[Group, int] = {}
        for name, width in (self.widths or {}).items():
            (group, *others), ids = structure.layer_units(name)
            if width >= len(ids):
                continue
            own = int(group.holds(ids).sum())
            units = (width - (len(ids) - own)) // (own // group.width)
            if others or units < 1 or group not in candidates.groups:
                reason = _why_not(group, others, units)
                raise ValueError(f"{name!r} cannot be capped at {width}: {reason}")
            most[group] = min(units, most.get(group, units))
        return lambda x: x.capped(most[x.subject]) if x.subject in most else x


def _why_not(group: Group, others: list[Group], units: int) -> str:
    if others:
        names = checks.listing(each.name for each in (group, *others))
        return f"its units are in several groups. Name one of them: {names}."
    if units < 1:
        return "that is less than one of its units. Raise it."
    if group.inexact:
        return f"{group.inexact}. Pass `allow_inexact=True`."
    return "its width may not be edited. Check `exclude` and `edits`."


def cap_at(edits: Edits) -> Cap:
    """Allows only options that need no more memory than these edits do."""

    def cap(decision: Decision) -> Decision:
        size = decisions.size_in(edits, decision)
        if size == UNSPLIT:  # A split adds an operator and a tensor.
            return decision.with_sizes(decision.sizes[-1:])
        return decision.capped(size)

    return cap
