"""The reports that training runs write to TensorBoard at their log steps."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from unitprune import checks
from unitprune.experiments.subject import Subject
from unitprune.graph.structure import Group
from unitprune.methods import masks, scorers, selection
from unitprune.methods.layers import Layers, choose_layers
from unitprune.methods.statistics import Statistics
from unitprune.methods.trials import Evaluator, Ladder, Trials

Methods = Sequence[tuple[str | scorers.Scorer, bool]]


def read_methods(argument: str, methods: Any) -> dict[scorers.Scorer, list[bool]]:
    """Checks `(scorer, is_bp)` pairs, and gathers each scorer's values of `is_bp`."""
    found: dict[scorers.Scorer, list[bool]] = {}
    named: dict[str, tuple[Any, scorers.Scorer]] = {}
    for method, is_bp in checks.pairs(argument, methods, "[('abs_mrs', True)]"):
        checks.booleans(is_bp=is_bp)
        scorer = scorers.find_scorer(method)
        name, source = scorers.scorer_name(scorer), inspect.unwrap(scorer)
        first_source, scorer = named.setdefault(name, (source, scorer))
        if first_source is not source:
            raise ValueError(
                f"`{argument}` has two scorers named {name!r}. Rename one."
            )
        if bool(is_bp) not in found.setdefault(scorer, []):
            found[scorer].append(bool(is_bp))
    return found


def evaluation(subject: Subject, evaluator: Evaluator) -> dict[str, float]:
    """Loss and accuracy on the two evaluation subsets."""
    figures = {}
    for prefix, name in (("val", "subset_val2"), ("test", "subset_test")):
        loss, accuracy = evaluator(subject.examples[name])
        figures.update({f"{prefix}_loss": loss, f"{prefix}_acc": accuracy})
    return figures


def live_units(subject: Subject, layers: Mapping[str, Group]) -> dict[str, np.ndarray]:
    """For each layer, True for the units that are not masked."""
    keep = masks.current(subject.structure)
    return {name: keep[group.ids] for name, group in layers.items()}


class Probe:
    """How much the loss would rise if some layers were pruned now."""

    def __init__(
        self,
        subject: Subject,
        methods: Methods,
        layers: Layers,
        fraction: float,
        seed: int,
    ) -> None:
        self._subject, self._fraction, self._seed = subject, fraction, seed
        self._methods = read_methods("probe_methods", methods)
        self._groups = list(
            dict.fromkeys(choose_layers(subject.structure, layers).values())
        )
        self._trials = Trials(subject.structure, self._groups, subject.meter.objective)

    def __call__(self) -> dict[str, float]:
        """The penalties, by their tags. The model is not changed."""
        statistics = Statistics(self._subject.meter, self._groups, self._seed)
        ladders = []
        for scorer, flags in self._methods.items():
            keep = statistics.keep
            for group in self._groups:
                scores = scorers.score(scorer, statistics, group)
                total = selection.count_for(self._fraction, group.width)
                keep = selection.without_lowest(keep, group, scores, total)
            repairs = [statistics.means() if is_bp else None for is_bp in flags]
            ladders.append(Ladder([statistics.keep, keep], repairs))
        sets = [self._subject.examples[name] for name in ("subset_val2", "subset_test")]
        results = self._trials.evaluate(sets, ladders)
        penalties = {}
        for (scorer, flags), figures in zip(
            self._methods.items(), results, strict=True
        ):
            rises = figures[:, 1, :, 0] - figures[:, 0, :, 0]
            for is_bp, (on_train, on_test) in zip(flags, rises.T.tolist(), strict=True):
                tag = f"pruning_penalty{'_bp' * is_bp}_{scorers.scorer_name(scorer)}"
                penalties.update({tag: on_train, f"{tag}_test": on_test})
        return penalties
