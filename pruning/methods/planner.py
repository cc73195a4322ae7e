"""One analysis of a model on a sample, from which any number of cuts are made."""

import functools
import inspect
from collections.abc import Sequence

import numpy as np

from unitprune.graph.groups import costs
from unitprune.graph.groups.structure import Group, Keep, Structure
from unitprune.graph.surgery.edits import Edits
from unitprune.inputs.examples import Chunk, Examples
from unitprune.methods.allocation import curve_scaling
from unitprune.methods.allocation.allocator import TOLERANCE, Allocator
from unitprune.methods.allocation.budget import Budget
from unitprune.methods.allocation.speed import SpeedBudget
from unitprune.methods.repair import apply, local_refit
from unitprune.methods.scoring import obs, registry, scorers, selection
from unitprune.methods.scoring.obs import Curve
from unitprune.methods.statistics.activations import Collector
from unitprune.methods.statistics.cache import Statistics
from unitprune.methods.task.description import SelfLabelled, Task
from unitprune.utils import checks, progress

ALLOCATIONS = ("measured", "uniform", "global")

# Measuring all groups may cost this many passes over the sample, or these MACs.
_PROBE_PASSES, _PROBE_MACS = 1.25, 4e11
_FEWEST_PROBES, _PROBE_OUTPUT_BYTES = 8, 48 * 2**20
# Choosing needs fewer examples than refitting: this many, or these MACs.
_CHOOSING_EXAMPLES, _CHOOSING_MACS = 384, 4e11


def check_allocation(name: str) -> None:
    """Refuses an unknown allocation."""
    if name not in ALLOCATIONS:
        raise ValueError(checks.unknown("allocation", name, ALLOCATIONS))


class Planner:
    """Chooses and repairs cuts of one model, which it leaves untouched.

    Args:
        structure: The model's structure. It must have the biases for a repair.
        groups: The groups that may lose units.
        sample: The examples to fit on, in random order.
        task: The task of that structure's model.
        seed: For `rand`, and for the positions that are sampled.
    """

    def __init__(
        self,
        structure: Structure,
        groups: Sequence[Group],
        sample: Chunk,
        task: Task,
        seed: int,
    ) -> None:
        self._structure, self._groups, self._seed = structure, groups, seed
        self._sample = Examples(structure.model, sample)
        macs = costs.macs(structure, structure.keep_all()) or 1
        spare = _probe_size(macs, len(groups), sample.size)
        output_bytes = sum(map(task.network.example_bytes, task.network.outputs))
        spare = min(spare, max(_FEWEST_PROBES, _PROBE_OUTPUT_BYTES // output_bytes))
        self._probes = (
            Examples(structure.model, sample.part(0, spare)) if spare else None
        )
        most = int(max(_CHOOSING_EXAMPLES, _CHOOSING_MACS / macs))
        examples = Examples(structure.model, sample.part(spare, spare + most))
        collector = Collector(structure, examples)
        collector.task = task if _has_labels(task, sample) else SelfLabelled.of(task)
        self._statistics = Statistics(collector, groups, seed)
        self._scores = functools.cache(self._score)
        self._curves = functools.cache(self._measure)

    def choose(
        self,
        budget: Budget | SpeedBudget,
        share: float,
        scorer: registry.Scorer,
        allocation: str,
    ) -> Keep:
        """The units that stay within a budget.

        Args:
            budget: The kind of budget.
            share: The share of it that remains.
            scorer: Orders the units within each group.
            allocation: Sets the widths. "measured" adds the least distance at the
                output, "uniform" takes one fraction everywhere, and "global" takes
                the lowest scores of all groups.
        """
        limit = budget.limit(share)
        choices = [budget.widths]
        if allocation == "measured":
            curves = self._curves(scorer)
            if budget.preferred is not budget.widths:
                choices.insert(0, budget.preferred)
        else:
            curves = {g: self._by_rank(g, scorer, allocation) for g in self._groups}
        for allowed in choices:
            pairs = zip(self._groups, allowed, strict=True)
            errors = [curves[group].errors[group.width - x] for group, x in pairs]
            widths = Allocator(budget.cost, allowed, errors)(
                limit, allocation != "measured"
            )
            if budget.cost(widths) >= (1 - TOLERANCE) * limit:
                break
        keep = self._structure.keep_all()
        for group, width in zip(self._groups, widths, strict=True):
            keep[group.start + curves[group].order[: group.width - width]] = False
        return keep

    def cut(self, keep: Keep, repair_name: str) -> Structure:
        """A new, narrow model, checked first and then repaired."""
        return apply.rebuild_and_repair(
            self._statistics, Edits(keep), repair_name, self._sample
        ).structure

    def release(self) -> None:
        """Frees what only another scorer's curves or another repair would need."""
        consumers = self._structure.consumers_of(self._groups)
        self._statistics.forget_covariances(
            but=[n for n in consumers if local_refit.needs_prefit(self._structure, n)]
        )

    def _score(self, scorer: registry.Scorer, group: Group) -> np.ndarray:
        return registry.score(scorer, self._statistics, group)

    def _order(self, scorer: registry.Scorer, group: Group) -> np.ndarray:
        return selection.ranking(
            self._scores(scorer, group), self._statistics.keep[group.ids]
        )

    def _measure(self, scorer: registry.Scorer) -> dict[Group, Curve]:
        statistics = self._statistics
        # Its order is found together with its curve.
        own_order = inspect.unwrap(scorer) is inspect.unwrap(scorers.reconstruction)
        orders = {
            g: None if own_order else self._order(scorer, g) for g in self._groups
        }
        curves = {}
        with progress.if_slow("ordering units", len(orders), "group") as bar:
            for group, order in orders.items():
                curves[group] = obs.curve(statistics, group, order)
                bar.advance()
        if self._probes is None or len(curves) < 2:
            return curves
        return curve_scaling.calibrate(statistics, curves, self._probes)

    def _by_rank(self, group: Group, scorer: registry.Scorer, allocation: str) -> Curve:
        """A curve whose errors say which group's next step comes first."""
        order = self._order(scorer, group)
        masked = np.flatnonzero(~self._statistics.keep[group.ids])
        ranks = np.arange(group.width + 1) / group.width
        if allocation == "global":
            scores = self._scores(scorer, group)[order]
            ranks = np.concatenate([np.full(len(masked) + 1, scores[0]), scores])
        return Curve(np.concatenate([masked, order]), ranks)


def _has_labels(task: Task, sample: Chunk) -> bool:
    """Whether the sample has labels that a loss can use. Pruning needs none."""
    try:
        return bool(task.targets(sample.part(0, task.network.chunk_size())).labels)
    except ValueError:
        return False


def _probe_size(macs: int, groups: int, size: int) -> int:
    """How many examples measure the groups. Each runs about half the model."""
    passes = groups * len(curve_scaling.LEVELS) / 2 or 1
    count = int(min(size / 5, max(_PROBE_PASSES * size, _PROBE_MACS / macs) / passes))
    return max(count, _FEWEST_PROBES) if size >= 5 * _FEWEST_PROBES else 0
