"""`unitprune eval_layer`."""

if __name__ == "__main__":
    from unitprune.experiments import launch

    launch.run_command("eval_layer")

import dataclasses
import itertools
import pathlib
from collections.abc import Mapping
from typing import Any

import gin
import keras
import numpy as np

from unitprune.experiments.common import outdir as outdirs
from unitprune.experiments.common import provenance, reporting
from unitprune.experiments.common.setup import PYTHON_ONLY, Options, Setup, prepare
from unitprune.experiments.common.sweep_store import Curve, SweepStore, pickle_name
from unitprune.graph.groups.structure import Group
from unitprune.methods.scoring import registry, selection
from unitprune.methods.scoring.layer_choice import Layers, choose_layers
from unitprune.methods.statistics.cache import Statistics
from unitprune.methods.sweeps import CutSeries, Trials
from unitprune.reports import sweep_table
from unitprune.utils import checks, files, progress

_EVALUATED = ("subset_val2", "subset_test")
_HASHED_AT_ONCE = 64


def sweep_counts(width: int, max_fraction: float, points: int) -> list[int]:
    """Evenly spaced numbers of units from 0 on, rounded down, with duplicates."""
    fractions = np.linspace(0, max_fraction, points)
    return [selection.count_for(fraction, width) for fraction in fractions]


@dataclasses.dataclass
class _Job:
    """One curve to make. `made_from` grows as more of it becomes known."""

    layer: str
    group: Group
    scorer: registry.Scorer
    repair: str
    name: str
    made_from: dict[str, Any]


@gin.configurable(denylist=PYTHON_ONLY)
def prune_layer_and_eval(
    dataset_name: str | None = None,
    pruning_methods: reporting.Methods = (("rand", True),),
    model_dir: files.PathLike = gin.REQUIRED,
    l_name: Layers = gin.REQUIRED,
    n_exps: int = gin.REQUIRED,
    val_size: int = gin.REQUIRED,
    max_pruning_fraction: float = gin.REQUIRED,
    seed: int = 8,
    *,
    outdir: files.PathLike,
    data_options: Options = None,
    model_options: Options = None,
) -> pathlib.Path:
    """Measures loss and accuracy as ever more of one layer is pruned.

    Each point is what pruning a fresh copy would give, with no fine-tuning.

    Args:
        dataset_name: None means the run folder's own, or else cifar10.
        pruning_methods: `(scorer, repair)` pairs. A repair is True ("mean"), False
            ("none") or "refit".
        model_dir: A run folder, one checkpoint in it, or a .keras file.
        l_name: A layer, a list of layers or a token. Each is swept on its own.
        n_exps: The number of points.
        val_size: The number of examples to score on.
        max_pruning_fraction: The share of the units that the last point lacks.
        seed: Drives the scoring subset and `rand`.
        outdir: The folder for the results. Those that it has are not made again.
        data_options: Arguments of `get_datasets`, in place of gin bindings.
        model_options: Arguments of `get_model`, likewise.

    Returns:
        The path of `sweep.csv`.
    """
    checks.integers(1, n_exps=n_exps, val_size=val_size)
    checks.fractions(max_pruning_fraction=max_pruning_fraction)
    checks.paths(model_dir=model_dir)
    methods = reporting.read_methods("pruning_methods", pruning_methods)
    with outdirs.claimed(outdir) as folder:
        store = SweepStore(folder)
        options = {**(data_options or {}), "val_size": val_size}
        setup = prepare(dataset_name, model_dir, seed, options, model_options)
        layers = choose_layers(setup.structure, l_name)
        sweep = _Sweep(setup, layers, n_exps, max_pruning_fraction)
        jobs = sweep.jobs(methods)
        # First by what is known at once, so that most refusals need no scoring.
        for job in jobs:
            store.is_done(job.name, job.made_from)
        sweep.score(jobs)
        done = [job.name for job in jobs if store.is_done(job.name, job.made_from)]
        outdirs.write_config(folder)
        sweep.run([job for job in jobs if job.name not in done], store)
        store.save({}, done)
        return folder / sweep_table.FILE


class _Sweep:
    def __init__(
        self, setup: Setup, layers: Mapping[str, Group], points: int, most: float
    ) -> None:
        self._setup, self._layers = setup, layers
        self._points, self._most = points, most
        self._sampling = setup.datasets.sampling
        self._statistics = Statistics(
            setup.collector, list(layers.values()), self._sampling.seed
        )
        self._scores: dict[tuple[str, registry.Scorer], np.ndarray] = {}

    def jobs(self, methods: Mapping[registry.Scorer, list[str]]) -> list[_Job]:
        """Every curve that is asked for, by layer and then by scorer."""
        common = self._settings()
        code = {scorer: provenance.code(scorer) for scorer in methods}
        return [
            _Job(
                layer,
                group,
                scorer,
                repair,
                pickle_name(
                    self._sampling.val_size, layer, registry.scorer_name(scorer), repair
                ),
                {**common, "the scorer's code": code[scorer]},
            )
            for layer, group in self._layers.items()
            for scorer, repairs in methods.items()
            for repair in repairs
        ]

    def _settings(self) -> dict[str, Any]:
        setup = self._setup
        arrays = (
            array
            for name in ("subset_val", *_EVALUATED)
            for chunk in setup.examples[name].chunks(_HASHED_AT_ONCE, "reading")
            for array in keras.tree.flatten(tuple(chunk))
        )
        settings = {
            "n_exps": self._points,
            "max_pruning_fraction": self._most,
            "seed": self._sampling.seed,
            "eval_size": self._sampling.eval_size,
            "the data": files.digest(arrays),
            **setup.model_settings(),
        }
        return provenance.plain(settings)

    def score(self, jobs: list[_Job]) -> None:
        """Scores the layers. The order also catches changes that no digest sees."""
        for job in jobs:
            key, statistics = (job.layer, job.scorer), self._statistics
            if key not in self._scores:
                self._scores[key] = registry.score(job.scorer, statistics, job.group)
            order = selection.ranking(self._scores[key], statistics.keep[job.group.ids])
            job.made_from["the order of the scores"] = files.digest([order.tolist()])

    def run(self, jobs: list[_Job], store: SweepStore) -> None:
        """Makes the curves, and stores each layer's as soon as they are there."""
        by_layer = [
            list(same) for _, same in itertools.groupby(jobs, lambda j: j.layer)
        ]
        size = sum(self._setup.datasets.parts[name].count for name in _EVALUATED)
        with progress.Progress("eval_layer", size * len(by_layer), "example") as bar:
            for same in by_layer:
                store.save(self._layer_curves(same, bar))

    def _layer_curves(
        self, jobs: list[_Job], bar: progress.Progress
    ) -> dict[str, Curve]:
        setup, group = self._setup, jobs[0].group
        counts = sweep_counts(group.width, self._most, self._points)
        distinct = sorted(set(counts))
        by_scorer = [
            list(same) for _, same in itertools.groupby(jobs, lambda j: j.scorer)
        ]
        results = Trials(setup.structure, [group], setup.collector.task).evaluate(
            self._statistics,
            [setup.examples[name] for name in _EVALUATED],
            [self._ladder(same, distinct) for same in by_scorer],
            bar.advance,
        )
        return {
            job.name: Curve(
                job.made_from,
                [
                    self._point(job, k, figures[:, distinct.index(k), index])
                    for k in counts
                ],
                self._dataset(),
            )
            for same, figures in zip(by_scorer, results, strict=True)
            for index, job in enumerate(same)
        }

    def _dataset(self) -> str:
        datasets, info = self._setup.datasets, self._setup.datasets.info
        counts = [datasets.parts[f"dataset_{x}"].count for x in ("train", "test")]
        return files.digest(
            [info.name, info.image_shape, info.scaling, info.class_names, counts]
        )

    def _ladder(self, jobs: list[_Job], counts: list[int]) -> CutSeries:
        group, statistics = jobs[0].group, self._statistics
        scores = self._scores[jobs[0].layer, jobs[0].scorer]
        return CutSeries(
            [
                selection.without_lowest(statistics.keep, group, scores, k)
                for k in counts
            ],
            [job.repair for job in jobs],
        )

    def _point(self, job: _Job, count: int, figures: np.ndarray) -> sweep_table.Point:
        return sweep_table.Point(
            layer=job.layer,
            method=registry.scorer_name(job.scorer),
            repair=job.repair,
            val_size=self._sampling.val_size,
            seed=self._sampling.seed,
            units=job.group.width,
            count=count,
            **dict(zip(sweep_table.FIGURES, figures.ravel().tolist(), strict=True)),
        )
