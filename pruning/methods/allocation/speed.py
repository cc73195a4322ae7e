"""A budget in measured time: allocate by a model of it, then time and correct."""

import math
from typing import Any

import numpy as np

from unitprune.backend import litert
from unitprune.graph.groups.structure import Structure
from unitprune.graph.surgery import rebuild
from unitprune.graph.surgery.edits import Edits
from unitprune.inputs.examples import Chunk
from unitprune.methods.allocation import decisions, latency
from unitprune.methods.allocation.budget import Chooser, Options
from unitprune.methods.allocation.cost_model import CostModel
from unitprune.methods.allocation.decisions import Candidates, Cap, Decision
from unitprune.methods.evaluation import timing
from unitprune.utils import progress

# A result counts from the speed-up that was asked for to this many times that.
_AIM, _CLOSE = 1.015, 1.035
_TRIES, _MOST_SHARES = 7, 20
_ROUNDS, _SECONDS, _PRECISION = 9, 2.0, 0.005

# A smaller saving is lost in the noise. And no kind of edit is written off entirely.
_LEAST_TELLING_SAVING, _LEAST_COMING_TRUE = 0.05, 0.1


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
        self._whole = 0.0  # The full model's predicted time, once layers are timed.
        self._speedups: dict[Any, float] = {}

    def _time_layers(self, speedup: float, choose: Chooser) -> None:
        """Makes the cost model: from layers alone, and then checked on whole models.

        A layer alone gains more from a cut than it does in a model, and the allocation
        picks the sizes whose timings were lucky. So each kind of edit is tried on its
        own, and its savings are scaled by the share of them that came true.
        """
        seconds = float(np.median(timing.take_turns([self._full], _ROUNDS, 0.2)))
        terms = latency.timed_terms(self._structure, self.decisions, self._runtime)
        self.cost_model = CostModel(terms, self.decisions, seconds)
        self._whole = self.problem().cost(self.problem().unchanged())
        kinds = {decision.edit for decision in self.decisions}
        if len(kinds) < 2:
            return
        came_true = {}
        for kind in sorted(kinds):
            alone = self._only(kind)
            predicted = 1 - alone.limit(1 / speedup) / self.limit(1)
            saved = 1 - 1 / self._speedup(choose(alone, 1 / speedup), speedup)
            if predicted > _LEAST_TELLING_SAVING and math.isfinite(saved):
                came_true[kind] = max(saved / predicted, _LEAST_COMING_TRUE)
        best = max(came_true.values(), default=1)
        width, rank = (came_true.get(kind, best) / best for kind in ("width", "rank"))
        terms = [latency.discounted(term, width, rank) for term in terms]
        self.cost_model = CostModel(terms, self.decisions, seconds)

    def _only(self, kind: str) -> "SpeedBudget":
        """The same budget, with no option but the last for the other kinds of edit."""
        return self.changed(
            lambda x: x if x.edit == kind else x.with_sizes(x.sizes[-1:])
        )

    def limit(self, share: float) -> float:
        """The predicted time for a share of the full model's, or else the least."""
        problem = self.problem()
        return max(share * self._whole, problem.cost(problem.cheapest())) * (1 + 1e-9)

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

    def search(
        self,
        speedup: float,
        choose: Chooser,
        cap: Cap = lambda x: x,
    ) -> list[Edits]:
        """The mildest cut that measures fast enough, and perhaps a rival to it.

        Errors are predicted for one edit at a time, and the refit makes up for more of
        a dropped block than that shows. So where a cut drops blocks and makes other
        edits too, the mildest cut that only drops blocks is worth repairing as well.

        Args:
            speedup: How many times as fast the model must be.
            choose: Gives the best of some options, for a predicted share of the time.
            cap: Takes from a decision the options that other limits forbid.
        """
        if not self._whole:
            self._time_layers(speedup, choose)
        capped = self.changed(cap)
        best, _ = capped._mildest(speedup, choose)
        if best is None:
            raise self._unreachable(speedup)
        is_mixed = best.dropped and (best.ranks or not best.keep.all())
        rival = capped._by_blocks(speedup, choose) if is_mixed else None
        return [best] if rival is None else [best, rival]

    def _by_blocks(self, speedup: float, choose: Chooser) -> Edits | None:
        """The mildest cut of blocks. Other edits make up for one that just misses."""
        best, too_slow = self._only("depth")._mildest(speedup, choose)
        if too_slow is None or _CLOSE * self._speedup(too_slow, speedup) < speedup:
            return best
        if best is not None and self._speedup(best, speedup) <= _CLOSE * speedup:
            return best

        def with_those_blocks(decision: Decision) -> Decision:
            taken = np.array([decisions.size_in(too_slow, decision)])
            return decision.with_sizes(taken) if decision.edit == "depth" else decision

        return self.changed(with_those_blocks)._mildest(speedup, choose)[0] or best

    def _mildest(
        self, speedup: float, choose: Chooser
    ) -> tuple[Edits | None, Edits | None]:
        """Times cuts and corrects their share.

        Returns:
            The mildest that is fast enough, and the deepest that is not. Or None.
        """
        target = share = 1 / (_AIM * speedup)
        low, high, best, too_slow = 0.0, 1.0, None, None
        timed_before = len(self._speedups)
        with progress.if_slow("timing cuts", _TRIES, "cut") as bar:
            # Where options are coarse, many shares give one cut, which is timed once.
            for _ in range(_MOST_SHARES):
                bar.advance(len(self._speedups) - timed_before - bar.n)
                if (
                    len(self._speedups) - timed_before == _TRIES
                    or high - low < _PRECISION
                ):
                    break
                found = self._speedup(edits := choose(self, share), speedup)
                if math.isnan(found):
                    low, share = share, (share + high) / 2
                    continue
                if found >= speedup:
                    low, best = share, edits
                    if found <= _CLOSE * speedup:
                        break
                else:
                    high, too_slow = share, edits
                # As if the time saved were in step with the predicted one.
                guess = 1 - (1 - share) * (1 - target) / max(1 - 1 / found, 1e-3)
                margin = (high - low) / 10 if best is not None and high < 1 else 0.005
                share = (
                    guess if low + margin < guess < high - margin else (low + high) / 2
                )
        best = choose(self, 0) if best is None else best
        return best if self._speedup(best, speedup) >= speedup else None, too_slow

    def _speedup(self, edits: Edits, wanted: float) -> float:
        """How many times as fast a cut is. NaN if the runtime crashes on it."""

        def enough(ratio: timing.Ratio) -> bool:
            miss = max(wanted - ratio.median, ratio.median - _CLOSE * wanted)
            return ratio.error < max(miss / 4, _PRECISION * wanted)

        structure = self._structure
        widths = tuple(int(edits.keep[group.ids].sum()) for group in structure.groups)
        key = widths, tuple(edits.ranks.items()), tuple(edits.dropped)
        if key not in self._speedups:
            shape = rebuild.shape_only(structure, edits)
            try:
                run = self._runtime.runner(shape, self._sample)
            except litert.Crash:
                return self._speedups.setdefault(key, math.nan)
            times = timing.take_turns([self._full, run], _ROUNDS, _SECONDS, enough)
            self._speedups[key] = timing.Ratio.of(times).median
        return self._speedups[key]
