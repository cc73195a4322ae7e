"""Trial cuts during training, whose rise in loss is logged."""

from collections.abc import Sequence
from typing import Any

from unitprune.experiments.common.setup import Setup
from unitprune.methods.repair.registry import repair_name
from unitprune.methods.scoring import registry, selection
from unitprune.methods.scoring.layer_choice import Layers, choose_layers
from unitprune.methods.statistics.cache import Statistics
from unitprune.methods.sweeps import CutEvaluator, CutSeries
from unitprune.utils import checks

Methods = Sequence[tuple[str | registry.Scorer, bool | str]]

_TAGS = {"none": "", "mean": "_bp"}


def read_methods(argument: str, methods: Any) -> dict[registry.Scorer, list[str]]:
    """Checks `(scorer, repair)` pairs, and gathers each scorer's repairs."""
    found: dict[registry.Scorer, list[str]] = {}
    pairs = checks.pairs(argument, methods, "[('abs_mrs', True)]")
    scorers = registry.distinct_scorers(argument, [method for method, _ in pairs])
    for scorer, (_, is_bp) in zip(scorers, pairs, strict=True):
        repair = repair_name(is_bp)
        if repair not in found.setdefault(scorer, []):
            found[scorer].append(repair)
    return found


class Probe:
    """How much the loss would rise if some layers were pruned now."""

    def __init__(
        self,
        setup: Setup,
        methods: Methods,
        layers: Layers,
        fraction: float,
        seed: int,
    ) -> None:
        self._setup, self._fraction, self._seed = setup, fraction, seed
        self._methods = read_methods("probe_methods", methods)
        groups = choose_layers(setup.structure, layers).values()
        self._groups = list(dict.fromkeys(groups))
        self._evaluator = CutEvaluator(
            setup.structure, self._groups, setup.collector.task
        )

    def __call__(self) -> dict[str, float]:
        """The penalties, by their tags. The model is not changed."""
        statistics = Statistics(self._setup.collector, self._groups, self._seed)
        series = []
        for scorer, repairs in self._methods.items():
            keep = statistics.keep
            for group in self._groups:
                scores = registry.score(scorer, statistics, group)
                total = selection.count_for(self._fraction, group.width)
                keep = selection.without_lowest(keep, group, scores, total)
            series.append(CutSeries([statistics.keep, keep], repairs))
        sets = [self._setup.examples[name] for name in ("subset_val2", "subset_test")]
        results = self._evaluator.evaluate(statistics, sets, series)
        penalties = {}
        for (scorer, repairs), figures in zip(
            self._methods.items(), results, strict=True
        ):
            rises = figures[:, 1, :, 0] - figures[:, 0, :, 0]
            for repair, on_train, on_test in zip(repairs, *rises.tolist(), strict=True):
                suffix = _TAGS.get(repair, f"_{repair}")
                tag = f"pruning_penalty{suffix}_{registry.scorer_name(scorer)}"
                penalties.update({tag: on_train, f"{tag}_test": on_test})
        return penalties
