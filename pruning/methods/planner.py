"""One analysis of a model on a sample, from which any number of cuts are made."""

import functools
import inspect
from collections.abc import Sequence

import numpy as np

from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups import costs
from unitprune.graph.groups.structure import Group, Keep, Structure
from unitprune.graph.surgery import rebuild, shrink
from unitprune.inputs.examples import Chunk, Examples
from unitprune.methods.allocation import curve_scaling
from unitprune.methods.allocation.allocator import TOLERANCE, Allocator
from unitprune.methods.allocation.budget import Budget
from unitprune.methods.allocation.speed import SpeedBudget
from unitprune.methods.repair import layerwise_refit, local_refit, mean
from unitprune.methods.scoring import registry, scorers, selection
from unitprune.methods.scoring.obs import Curve
from unitprune.methods.statistics.activations import Collector
from unitprune.methods.statistics.covariance import Covariance
from unitprune.methods.statistics.design_matrix import DesignMatrix, Folded
from unitprune.methods.statistics.unit_stats import Statistics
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
        wide = self._structure
        narrow = shrink.shrink(wide, keep, self._sample)
        if repair_name != "refit":
            first = self._statistics.repair(repair_name, keep)
        else:
            first = local_refit.local_refit(self._head_starts, keep)
        twins = rebuild.twin_variables(wide, narrow)
        for variable, value in mean.new_values(wide, first, keep):
            twins[id(variable)].assign(rebuild.narrowed(wide, keep, variable, value))
        if repair_name == "refit":
            layerwise_refit.refit_model(wide, narrow, keep, self._sample, self._seed)
        return narrow

    def release(self) -> None:
        """Frees what only another scorer's curves would need."""
        if "covariances" in vars(self._statistics):
            self._statistics.covariances = self._head_starts

    @functools.cached_property
    def _head_starts(self) -> dict[Node, Covariance]:
        """The layers that the sequential refit skips or fits poorly get a local one."""
        wide = self._structure
        nodes = [
            node
            for node in wide.consumers_of(self._groups)
            if wide.network.is_shared(node)
            or wide.linear(node).fit != "any"
            or Folded(DesignMatrix(wide, node)).places > 1
        ]
        return {node: self._statistics.covariances[node] for node in nodes}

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
        curves, covariances = {}, statistics.covariances
        with progress.if_slow("ordering units", len(orders), "group") as bar:
            for group, order in orders.items():
                curves[group] = statistics.curve(group, order)
                bar.advance()
        if self._probes is None or len(curves) < 2:
            return curves
        return curve_scaling.calibrate(
            self._structure,
            curves,
            covariances,
            statistics.collector.task.outputs,
            self._probes,
        )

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
