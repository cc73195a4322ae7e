"""One analysis of a model on a sample, from which any number of edits are chosen."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups import costs
from unitprune.graph.groups.structure import Group, Structure
from unitprune.graph.surgery.edits import Edits
from unitprune.graph.surgery.rebuilt import Rebuilt
from unitprune.inputs.examples import Chunk, Examples
from unitprune.methods.allocation import curve_scaling, decisions, problem, strategies
from unitprune.methods.allocation.budget import Options
from unitprune.methods.allocation.decisions import Candidates, Decision
from unitprune.methods.allocation.problem import Choice
from unitprune.methods.repair import apply, biases, local_refit
from unitprune.methods.scoring import low_rank, obs, registry, scorers, selection
from unitprune.methods.scoring.low_rank import Spectrum
from unitprune.methods.scoring.obs import Curve
from unitprune.methods.scoring.registry import Scorer
from unitprune.methods.statistics.activations import Collector
from unitprune.methods.statistics.cache import Statistics
from unitprune.methods.task.description import SelfLabelled, Task
from unitprune.utils import progress

# Measuring one kind of edit may cost this many passes over the sample, or these MACs.
_PROBE_PASSES, _PROBE_MACS = 1.25, 4e11
_FEWEST_PROBES, _PROBE_OUTPUT_BYTES = 8, 48 * 2**20
# Choosing needs fewer examples than refitting: this many, or these MACs.
_CHOOSING_EXAMPLES, _CHOOSING_MACS = 384, 4e11
# Each edit is measured alone, with a local repair. The refit of all layers then makes
# up for more of some kinds than of others. A lower weight favours a kind.
_EDIT_WEIGHTS = {"width": 1.0, "rank": 0.7, "depth": 1.0}


class Planner:
    """Chooses and repairs edits of one model, which it leaves untouched.

    Args:
        structure: The model's structure. It must have the biases for a repair.
        candidates: What may be edited.
        sample: The examples to fit on, in random order.
        task: The task of that structure's model.
        seed: For `rand`, and for the positions that are sampled.
    """

    def __init__(
        self,
        structure: Structure,
        candidates: Candidates,
        sample: Chunk,
        task: Task,
        seed: int,
    ) -> None:
        self._structure, self._candidates = structure, candidates
        self._sample = Examples(structure.model, sample)
        macs = costs.macs(structure, structure.keep_all()) or 1
        count = _probe_count(task, macs, candidates, sample.size)
        self._probes = (
            Examples(structure.model, sample.part(0, count)) if count else None
        )
        most = int(max(_CHOOSING_EXAMPLES, _CHOOSING_MACS / macs))
        examples = Examples(structure.model, sample.part(count, count + most))
        collector = Collector(structure, examples)
        collector.task = task if _has_labels(task, sample) else SelfLabelled.of(task)
        self._statistics = Statistics(
            collector, candidates.groups, seed, candidates.layers
        )
        self._scores = functools.cache(self._score)
        self._curves = functools.cache(self._find_curves)
        self._errors = functools.cache(self._measure)

    def choose(
        self, options: Options, share: float, scorer: Scorer, allocation: str
    ) -> Edits:
        """The edits that fit a budget.

        Args:
            options: The options, and their cost.
            share: The share of the cost that remains.
            scorer: Orders the units within each group.
            allocation: A registered allocation.
        """
        while True:
            posed = options.problem(
                options.limit(share),
                functools.partial(self._errors_of, scorer),
                functools.partial(self._scores_of, scorer),
            )
            choice = problem.solve(allocation, posed)
            is_met = posed.cost(choice) >= (1 - strategies.TOLERANCE) * posed.limit
            if is_met or options.finer is None:
                return self._edits(options, choice, scorer, allocation)
            options = options.finer

    def cut(self, edits: Edits, repair_name: str) -> Rebuilt:
        """A new model with the edits, checked first and then repaired."""
        return apply.rebuild_and_repair(
            self._statistics, edits, repair_name, self._sample, self._spectra
        )

    def release(self) -> None:
        """Frees what only another scorer's curves or another repair would need."""
        structure, candidates = self._structure, self._candidates
        consumers = structure.consumers_of(candidates.groups)
        prefitted = [n for n in consumers if local_refit.needs_prefit(structure, n)]
        self._statistics.forget_covariances(but=[*prefitted, *candidates.layers])

    def _edits(
        self, options: Options, choice: Choice, scorer: Scorer, allocation: str
    ) -> Edits:
        groups = [x.subject for x in options.decisions if x.edit == "width"]
        if allocation not in strategies.WIDTH_ONLY and _is_obs(scorer):
            orders = {group: self._curves(scorer)[group].order for group in groups}
        else:
            orders = {group: self._masked_first(scorer, group) for group in groups}
        return decisions.to_edits(self._structure, options.decisions, choice, orders)

    def _score(self, scorer: Scorer, group: Group) -> np.ndarray:
        return registry.score(scorer, self._statistics, group)

    def _live_order(self, scorer: Scorer, group: Group) -> np.ndarray:
        live = self._statistics.keep[group.ids]
        return selection.ranking(self._scores(scorer, group), live)

    def _masked_first(self, scorer: Scorer, group: Group) -> np.ndarray:
        masked = np.flatnonzero(~self._statistics.keep[group.ids])
        return np.concatenate([masked, self._live_order(scorer, group)])

    def _scores_of(self, scorer: Scorer, decision: Decision) -> np.ndarray:
        if decision.edit != "width":
            return np.zeros(len(decision.sizes))
        group = decision.subject
        scores = self._scores(scorer, group)[self._live_order(scorer, group)]
        # Masked units, and removing none, count as the lowest live one.
        rising = np.concatenate(
            [np.full(group.width + 1 - len(scores), scores[0]), scores]
        )
        return rising[group.width - decision.sizes]

    def _errors_of(self, scorer: Scorer, decision: Decision) -> np.ndarray:
        errors = self._errors(scorer)[decision.subject]
        sizes = np.minimum(decision.sizes, len(errors) - 1).astype(int)
        return _EDIT_WEIGHTS[decision.edit] * errors[sizes]

    def _find_curves(self, scorer: Scorer) -> dict[Group, Curve]:
        groups, curves = self._candidates.groups, {}
        with progress.if_slow("ordering units", len(groups), "group") as bar:
            for group in groups:
                # The order of `reconstruction` is found together with its curve.
                order = None if _is_obs(scorer) else self._live_order(scorer, group)
                curves[group] = obs.curve(self._statistics, group, order)
                bar.advance()
        return curves

    @functools.cached_property
    def _spectra(self) -> dict[Node, Spectrum]:
        structure, layers, found = self._structure, self._candidates.layers, {}
        with progress.if_slow("factoring layers", len(layers), "layer") as bar:
            for node in layers:
                found[node] = low_rank.spectrum(
                    self._statistics,
                    node,
                    structure.linear(node).kernel.numpy(),
                    structure.keep_all(),
                    biases.takes_shift(structure, node),
                )
                bar.advance()
        return found

    def _measure(self, scorer: Scorer) -> Mapping[Any, np.ndarray]:
        """For each group, layer and block, its error at each size from 0."""
        curves, spectra = self._curves(scorer), self._spectra
        blocks, count = self._candidates.blocks, len(curves) + len(spectra)
        if blocks or (self._probes is not None and count > 1):
            # With very few examples none are spared, and blocks are measured on all.
            probes = self._probes or self._sample
            return curve_scaling.measured_errors(
                self._statistics, curves, spectra, blocks, probes
            )
        by_width = {group: curve.errors[::-1] for group, curve in curves.items()}
        return {**by_width, **{node: each.errors for node, each in spectra.items()}}


def _is_obs(scorer: Scorer) -> bool:
    return inspect.unwrap(scorer) is inspect.unwrap(scorers.reconstruction)


def _has_labels(task: Task, sample: Chunk) -> bool:
    """Whether the sample has labels that a loss can use. Pruning needs none."""
    try:
        return bool(task.targets(sample.part(0, task.network.chunk_size())).labels)
    except ValueError:
        return False


def _probe_count(task: Task, macs: int, candidates: Candidates, size: int) -> int:
    """How many examples measure the edits. Each edit runs about half the model."""
    if size < 5 * _FEWEST_PROBES:
        return 0
    trials = max(
        len(candidates.groups) * len(curve_scaling.WIDTH_LEVELS),
        len(candidates.layers) * len(curve_scaling.RANK_LEVELS)
        + len(candidates.blocks),
        1,
    )
    affordable = max(_PROBE_PASSES * size, _PROBE_MACS / macs) / (trials / 2)
    output_bytes = sum(map(task.network.example_bytes, task.network.outputs))
    most = min(size / 5, affordable, _PROBE_OUTPUT_BYTES / output_bytes)
    return max(int(most), _FEWEST_PROBES)
