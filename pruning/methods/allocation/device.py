"""Budgets in bytes of flash and of RAM: the choice that their estimates allow."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from unitprune.graph.groups.structure import Structure
from unitprune.graph.surgery.edits import Edits
from unitprune.methods.allocation import decisions, device_costs
from unitprune.methods.allocation.budget import Chooser, Options
from unitprune.methods.allocation.cost_model import Costs
from unitprune.methods.allocation.decisions import UNSPLIT, Decision

# Splits add to what the runtime keeps, so the room for activations takes some rounds.
_ROUNDS = 6
_CLOSE = 0.98


class Bytes(NamedTuple):
    """Flash and RAM. As limits, either may be infinite."""

    flash: float
    ram: float


class _Limited(Options):
    """Options whose limit is a number of bytes, or else the least that they reach."""

    def __init__(
        self,
        structure: Structure,
        options: Sequence[Decision],
        costs: Costs,
        most: float,
    ) -> None:
        super().__init__(structure)
        self.decisions, self.cost_model, self._most = options, costs, most

    def limit(self, share: float) -> float:
        problem = self.problem()
        return max(self._most, problem.cost(problem.cheapest())) + 0.5


class DeviceBudget:
    """Chooses edits within limits on both.

    The peak of RAM involves few layers, so those are cut first. The budget of flash is
    then spread over all, with no option that would raise the peak again.

    Args:
        structure: The model's structure.
        options: The decisions, with all their options.
    """

    def __init__(self, structure: Structure, options: Sequence[Decision]) -> None:
        self._structure, self._decisions = structure, options
        self.flash = device_costs.Flash(structure, options)
        self.ram = device_costs.Ram(structure, options)

    def sizes(self, edits: Edits) -> list[float]:
        """What each decision is in some edits."""
        return [decisions.size_in(edits, each) for each in self._decisions]

    def estimate(self, edits: Edits) -> Bytes:
        """What the model needs with some edits."""
        sizes = self.sizes(edits)
        return Bytes(self.flash(sizes), self.ram(sizes))

    def smallest(self) -> Edits:
        """The edits that leave least."""
        options = _Limited(self._structure, self._decisions, self.flash.cost_model, 0)
        choice = options.problem().cheapest()
        return decisions.to_edits(self._structure, self._decisions, choice)

    def choose(self, limits: Bytes, choose: Chooser) -> Edits:
        """The mildest edits whose estimates are within the limits, or the smallest."""
        whole = [float(each.sizes[-1]) for each in self._decisions]
        room, fitting = limits.ram - self.ram.persistent(whole), dict[float, Edits]()
        for _ in range(_ROUNDS):
            edits = self._within(limits.flash, room, choose)
            needed = self.estimate(edits).ram
            peak = needed - self.ram.persistent(self.sizes(edits))
            if needed <= limits.ram:
                has_settled = peak in fitting or self.ram(whole) <= limits.ram
                fitting[peak] = edits
                if has_settled or needed >= _CLOSE * limits.ram:
                    break
            # An option that only just failed must not come again.
            room = peak + limits.ram - needed - (needed > limits.ram)
        if fitting:
            return fitting[max(fitting)]
        return self._within(0, 0, choose)

    def _within(self, flash: float, room: float, choose: Chooser) -> Edits:
        structure, options = self._structure, self._decisions
        if math.isfinite(room):
            excess = self.ram.excess(max(room, 1))
            edits = choose(_Limited(structure, options, excess, excess.most), 1)
            if self.flash(self.sizes(edits)) <= flash:
                return edits
            options = self._not_raising(excess, self.sizes(edits))
        return choose(_Limited(structure, options, self.flash.cost_model, flash), 1)

    def _not_raising(self, excess: Costs, sizes: list[float]) -> list[Decision]:
        """The options up to these sizes, without the splits that would not fit."""
        found = []
        for index, (decision, size) in enumerate(
            zip(self._decisions, sizes, strict=True)
        ):
            allowed = decision.sizes[decision.sizes <= size]
            if size == UNSPLIT:
                beyond = excess.part(sizes, index, allowed)
                allowed = allowed[beyond <= beyond[-1]]
            found.append(decision.with_sizes(allowed))
        return found
