"""`unitprune compare`."""

if __name__ == "__main__":
    from unitprune.experiments import launch

    launch.run_command("compare")

import itertools
import pathlib
from collections.abc import Sequence
from typing import Any

import gin

from unitprune.experiments.common import provenance
from unitprune.experiments.common.setup import PYTHON_ONLY, Options, Setup, prepare
from unitprune.experiments.common.store import claim
from unitprune.methods import planner
from unitprune.methods.allocation.budget import Budget, read_shares
from unitprune.methods.allocation.decisions import Candidates
from unitprune.methods.allocation.problem import ALLOCATIONS
from unitprune.methods.evaluation import assessment
from unitprune.methods.evaluation.evaluator import Evaluator
from unitprune.methods.repair.registry import repair_name
from unitprune.methods.scoring import registry
from unitprune.methods.scoring.layer_choice import free_groups
from unitprune.reports import compare_table
from unitprune.reports.compare_table import Comparison, Row
from unitprune.utils import checks, files, progress

# Each with the allocation of its paper. `bn_scale` needs batch norm in every group.
DEFAULT_SCORERS = (
    ("reconstruction", "measured"),
    ("group_magnitude", "uniform"),
    ("fpgm", "uniform"),
    ("lamp", "global"),
    ("variance", "uniform"),
    ("gate_gradient", "global"),
    ("rand", "uniform"),
)

Method = tuple[registry.Scorer, str]


@gin.configurable(denylist=PYTHON_ONLY)
def compare_methods(
    model_dir: files.PathLike = gin.REQUIRED,
    scorers: Sequence[Any] = DEFAULT_SCORERS,
    repairs: Sequence[str | bool] = ("none", "mean", "refit"),
    budgets: Sequence[float] = (0.75, 0.5, 0.25),
    seeds: Sequence[int] = (8, 9, 10),
    dataset_name: str | None = None,
    exclude: Sequence[str] = (),
    round_to: int | None = None,
    *,
    outdir: files.PathLike,
    data_options: Options = None,
    model_options: Options = None,
) -> pathlib.Path:
    """Prunes a model to equal MACs with every scorer, repair, budget and seed.

    Each model is fitted on `subset_val`, and measured on `subset_test` with no
    fine-tuning.

    Args:
        model_dir: A run folder, one checkpoint in it, or a .keras file.
        scorers: Scorers, or `(scorer, allocation)` pairs. Alone, a scorer gets
            the allocation "measured".
        repairs: Of "none", "mean" and "refit".
        budgets: Shares of the MACs that remain.
        seeds: Each drives the scoring subset and `rand`.
        dataset_name: None means the run folder's own, or else cifar10.
        exclude: Layers that keep their width.
        round_to: As for `prune`.
        outdir: The folder for the results. Those that it has are not made again.
        data_options: Arguments of `get_datasets`, in place of gin bindings.
        model_options: Arguments of `get_model`, likewise.

    Returns:
        The path of `compare.csv`.
    """
    checks.paths(model_dir=model_dir)
    checks.lists(scorers=scorers, repairs=repairs, seeds=seeds)
    methods, shares = _read_scorers(scorers), read_shares("budgets", budgets)
    cases = list(itertools.product(methods, shares, map(repair_name, repairs)))
    for seed in seeds:
        checks.seed(seed)
    with (
        claim(outdir, Comparison) as store,
        progress.Progress("compare", len(cases) * len(seeds), "model") as bar,
    ):
        results = store.record or Comparison({}, [])
        for seed in seeds:
            setup = prepare(dataset_name, model_dir, seed, data_options, model_options)
            trial = _Trial(setup, exclude, round_to, shares)
            # A later start may add scorers, or leave some out.
            settings = {**results.made_from, **trial.settings(methods)}
            store.require_same({**settings, **results.made_from}, settings)
            results.made_from = settings
            store.save_config()
            for (scorer, allocation), share, repair in cases:
                key = registry.scorer_name(scorer), allocation, repair, share, seed
                if all(row.key != key for row in results.rows):
                    figures = trial.run(scorer, allocation, repair, share)
                    results.rows.append(Row(*key, *figures))
                    store.save(results)
                bar.advance()
        store.save(results)
        store.save_config()  # Now with the scorers' defaults.
        return store.folder / compare_table.FILE


def _read_scorers(entries: Sequence[Any]) -> list[Method]:
    listed = [x if isinstance(x, list | tuple) else (x, "measured") for x in entries]
    pairs = checks.pairs("scorers", listed, "[('lamp', 'global')]")
    for _, allocation in pairs:
        ALLOCATIONS.name_of(allocation)
    found = registry.distinct_scorers("scorers", [scorer for scorer, _ in pairs])
    return [(scorer, pair[1]) for scorer, pair in zip(found, pairs, strict=True)]


class _Trial:
    """One seed's analysis, which serves all its methods."""

    def __init__(
        self,
        setup: Setup,
        exclude: Sequence[str],
        round_to: int | None,
        shares: list[float],
    ) -> None:
        self._options = {"exclude": exclude, "round_to": round_to}
        self._setup = setup = setup.with_biases(free_groups(setup.structure, exclude))
        structure, examples = setup.structure, setup.examples["subset_val"]
        groups = free_groups(structure, exclude)
        self._budget = Budget(structure, Candidates(groups), "macs", round_to)
        for share in shares:
            self._budget.limit(share)
        (sample,) = examples.chunks(examples.size())
        seed = setup.datasets.sampling.seed
        self._planner = planner.Planner(
            structure, Candidates(groups), sample, setup.collector.task, seed
        )

    def settings(self, methods: list[Method]) -> dict[str, Any]:
        settings = {**self._options, **self._setup.settings("val_size", "eval_size")}
        for scorer, _ in methods:
            name = registry.scorer_name(scorer)
            settings[f"the code of {name}"] = provenance.code(scorer)
        return provenance.plain(settings)

    def run(
        self, scorer: registry.Scorer, allocation: str, repair: str, share: float
    ) -> tuple[int, int, float, float]:
        """The pruned model's MACs, parameters, test loss and test accuracy."""
        edits = self._planner.choose(self._budget, share, scorer, allocation)
        narrow = self._planner.cut(edits, repair).structure
        evaluate = Evaluator(narrow.network, self._setup.collector.task)
        loss, accuracy, _ = evaluate(self._setup.examples["subset_test"])
        return *assessment.sizes(narrow), loss, accuracy
