"""A budget in measured time: allocate by a model of it, then time and correct."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from unitprune.backend import litert
from unitprune.graph.groups.structure import Structure
from unitprune.graph.surgery import rebuild
from unitprune.graph.surgery.edits import Edits
from unitprune.graph.surgery.splits import Split
from unitprune.inputs.examples import Chunk
from unitprune.methods.allocation import decisions, latency
from unitprune.methods.allocation.budget import Options
from unitprune.methods.allocation.cost_model import CostModel
from unitprune.methods.allocation.decisions import Candidates
from unitprune.methods.evaluation import timing
from unitprune.utils import progress

# A result counts from the speed-up that was asked for to this many times that.
_AIM, _CLOSE = 1.015, 1.035
_TRIES = 7
_ROUNDS, _SECONDS, _PRECISION = 9, 2.0, 0.005


def _fast_widths(width: int, runtime: str) -> np.ndarray:
    """Kernels work on vectors, so other widths cost as much as the next multiple."""
    multiples = decisions.allowed_widths(
        width, 16 if width >= 128 else 8 if width >= 32 else 4
    )
    if runtime != "keras":
        return multiples
    slivers = np.array([1, 2, 4] if width < 128 else [8])
    return np.union1d(multiples, slivers[slivers < width])


class SpeedBudget(Options):
    """The options for a budget in time, and the time that they take.

    Args:
        structure: The model's structure.
        candidates: What may be edited.
        runtime: Where to measure.
        sample: Examples to time on.
        round_to: Widths are multiples of this. None chooses by a group's size.
        original: The model to be faster than: `structure` without added biases.
    """

    def __init__(
        self,
        structure: Structure,
        candidates: Candidates,
        runtime: timing.Runtime,
        sample: Chunk,
        round_to: int | None,
        original: Structure,
    ) -> None:
        super().__init__(structure)
        self._runtime, self._sample = runtime, sample
        widths = [
            decisions.allowed_widths(g.width, round_to)
            if round_to
            else _fast_widths(g.width, runtime.name)
            for g in candidates.groups
        ]
        self.decisions = decisions.decisions_for(
            structure, candidates, widths, round_to
        )
        self._full = runtime.runner(original, sample)
        self._speedups: dict[Any, float] = {}

    @functools.cached_property
    def cost_model(self) -> CostModel:  # type: ignore[override]
        """The seconds that a choice should take."""
        seconds = float(np.median(timing.take_turns([self._full], _ROUNDS, 0.2)))
        return latency.timed(self._structure, self.decisions, self._runtime, seconds)

    def limit(self, share: float) -> float:
        """The predicted time for a share of the full model's, or else the least."""
        problem = self.problem()
        least, whole = map(problem.cost, (problem.cheapest(), problem.unchanged()))
        return max(share * whole, least) * (1 + 1e-9)

    def require(self, speedup: float) -> None:
        """Refuses a speed-up that even the smallest models do not give."""
        # Between narrow layers a split only adds a call, so it is tried both ways.
        lowest = [0] * len(self.decisions)
        unsplit = [-1 % len(x.sizes) if x.edit == "rank" else 0 for x in self.decisions]
        smallest = (
            decisions.to_edits(self._structure, self.decisions, choice)
            for choice in (unsplit, lowest)
        )
        if all(self._speedup(edits, speedup) < speedup for edits in smallest):
            raise self._unreachable(speedup)

    def _unreachable(self, speedup: float) -> ValueError:
        most = max([1, *filter(math.isfinite, self._speedups.values())])
        return ValueError(
            f"`speedup={speedup:g}` cannot be reached: the most is about "
            f"{math.floor(100 * most) / 100:g} in {self._runtime.name} at batch "
            f"{self._runtime.batch_size}, with all that may be edited at its "
            "smallest. Ask for less, exclude less, or time a "
            "larger batch, where fixed costs count for less."
        )

    def search(self, speedup: float, choose: Callable[[float], Edits]) -> Edits:
        """The mildest cut that measures fast enough.

        Args:
            speedup: How many times as fast the model must be.
            choose: Gives the best cut for a predicted share of the time.
        """
        target = share = 1 / (_AIM * speedup)
        low, high, best = 0.0, 1.0, None
        with progress.if_slow("timing cuts", _TRIES, "cut") as bar:
            for _ in range(_TRIES):
                found = self._speedup(edits := choose(share), speedup)
                if math.isnan(found):
                    low, share = share, (share + high) / 2
                    continue
                if found >= speedup:
                    low, best = share, edits
                    if found <= _CLOSE * speedup:
                        break
                else:
                    high = share
                # As if the time saved were in step with the predicted one.
                guess = 1 - (1 - share) * (1 - target) / max(1 - 1 / found, 1e-3)
                margin = (high - low) / 10 if best is not None and high < 1 else 0.005
                share = (
                    guess if low + margin < guess < high - margin else (low + high) / 2
                )
                bar.advance()
        best = choose(0) if best is None else best
        if not self._speedup(best, speedup) >= speedup:
            raise self._unreachable(speedup)
        return best

    def _speedup(self, edits: Edits, wanted: float) -> float:
        """How many times as fast a cut is. NaN if the runtime crashes on it."""

        def enough(ratio: timing.Ratio) -> bool:
            miss = max(wanted - ratio.median, ratio.median - _CLOSE * wanted)
            return ratio.error < max(miss / 4, _PRECISION * wanted)

        structure = self._structure
        widths = tuple(int(edits.keep[group.ids].sum()) for group in structure.groups)
        key = widths, tuple(edits.ranks.items()), tuple(edits.dropped)
        if key not in self._speedups:
            factors = {
                node: Split(structure, node).random_factors(rank)
                for node, rank in edits.ranks.items()
            }
            rebuilt = rebuild.rebuild(structure, edits, factors=factors)
            try:
                run = self._runtime.runner(rebuilt.structure, self._sample)
            except litert.Crash:
                return self._speedups.setdefault(key, math.nan)
            times = timing.take_turns([self._full, run], _ROUNDS, _SECONDS, enough)
            self._speedups[key] = timing.Ratio.of(times).median
        return self._speedups[key]
