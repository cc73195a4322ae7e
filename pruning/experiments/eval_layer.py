"""`unitprune eval_layer`."""

if __name__ == "__main__":
    from unitprune.experiments import launch

    launch.run_command("eval_layer")

import itertools
import pathlib
import pickle
import urllib.parse
from collections.abc import Mapping
from typing import Any, NamedTuple

import gin
import keras
import numpy as np

from unitprune.data.sources import Dataset
from unitprune.experiments.common import provenance
from unitprune.experiments.common.probe import Methods, read_methods
from unitprune.experiments.common.setup import PYTHON_ONLY, Options, Setup, prepare
from unitprune.experiments.common.store import Store, claim
from unitprune.graph.groups.structure import Group
from unitprune.methods.scoring import registry, selection
from unitprune.methods.scoring.layer_choice import Layers, choose_layers
from unitprune.methods.statistics.cache import Statistics
from unitprune.methods.sweeps import CutEvaluator, CutSeries
from unitprune.reports import sweep_table
from unitprune.reports.sweep_table import Curve, Sweep
from unitprune.utils import checks, files, progress

_EVALUATED = ("subset_val2", "subset_test")
_HASHED_AT_ONCE = 64
_PICKLE_PROTOCOL = 4


def sweep_counts(width: int, max_fraction: float, points: int) -> list[int]:
    """Evenly spaced numbers of units from 0 on, rounded down, with duplicates."""
    fractions = np.linspace(0, max_fraction, points)
    return [selection.count_for(fraction, width) for fraction in fractions]


@gin.configurable(denylist=PYTHON_ONLY)
def prune_layer_and_eval(
    dataset_name: Dataset | None = None,
    pruning_methods: Methods = (("rand", True),),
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
    methods = read_methods("pruning_methods", pruning_methods)
    with claim(outdir, Sweep) as store:
        options = {**(data_options or {}), "val_size": val_size}
        setup = prepare(dataset_name, model_dir, seed, options, model_options)
        layers = choose_layers(setup.structure, l_name)
        _Sweeper(store, setup, layers, n_exps, max_pruning_fraction).run(methods)
        return store.folder / sweep_table.FILE


class _Job(NamedTuple):
    """One curve to make, for a layer."""

    scorer: registry.Scorer
    repair: str
    pickle_name: str
    made_from: dict[str, Any]
    scores: np.ndarray


class _Sweeper:
    """Makes the curves that a folder lacks. Each counts once its pickle is there."""

    def __init__(
        self,
        store: Store[Sweep],
        setup: Setup,
        layers: Mapping[str, Group],
        points: int,
        max_fraction: float,
    ) -> None:
        self._store, self._setup, self._layers = store, setup, layers
        self._points, self._max_fraction = points, max_fraction
        self._results = store.record or Sweep({})
        self._sampling = setup.datasets.sampling
        groups = list(layers.values())
        self._statistics = Statistics(setup.collector, groups, self._sampling.seed)

    def run(self, methods: Mapping[registry.Scorer, list[str]]) -> None:
        """Scores all layers, and then measures and stores one after another."""
        settings = self._settings()
        jobs = {
            layer: [
                job
                for scorer, repairs in methods.items()
                for job in self._jobs(layer, scorer, repairs, settings)
            ]
            for layer in self._layers
        }
        self._store.save_config()
        size = sum(self._setup.datasets.parts[name].count for name in _EVALUATED)
        with progress.Progress("eval_layer", size * len(jobs), "example") as bar:
            for layer, wanted in jobs.items():
                if missing := [x for x in wanted if not self._has(x.pickle_name)]:
                    self._measure(layer, missing, bar)
                else:
                    bar.advance(size)
                self._save(wanted)

    def _settings(self) -> dict[str, Any]:
        setup = self._setup
        arrays = (
            array
            for name in ("subset_val", *_EVALUATED)
            for chunk in setup.examples[name].chunks(_HASHED_AT_ONCE, "reading")
            for array in keras.tree.flatten((chunk.inputs, chunk.labels))
        )
        settings = {
            "n_exps": self._points,
            "max_pruning_fraction": self._max_fraction,
            "seed": self._sampling.seed,
            "eval_size": self._sampling.eval_size,
            "the data": files.digest(arrays),
            **setup.model_settings(),
        }
        return provenance.plain(settings)

    def _jobs(
        self,
        layer: str,
        scorer: registry.Scorer,
        repairs: list[str],
        settings: Mapping[str, Any],
    ) -> list[_Job]:
        """Scores a layer. Refuses stored curves that were made from anything else."""
        group, method = self._layers[layer], registry.scorer_name(scorer)
        names = [
            pickle_name(self._sampling.val_size, layer, method, x) for x in repairs
        ]
        made_from = {**settings, "the scorer's code": provenance.code(scorer)}
        self._require_same(names, made_from)  # Most refusals need no scoring.
        scores = registry.score(scorer, self._statistics, group)
        order = selection.ranking(scores, self._statistics.keep[group.ids])
        made_from["the order of the scores"] = files.digest([order.tolist()])
        # The order shows changes to a user's scorer that no digest of its code sees.
        # A built-in scorer's may differ in near ties from one version to the next.
        if not getattr(scorer, "__module__", "").startswith("unitprune."):
            self._require_same(names, made_from)
        pairs = zip(repairs, names, strict=True)
        return [_Job(scorer, repair, name, made_from, scores) for repair, name in pairs]

    def _has(self, name: str) -> bool:
        return (self._store.folder / name).exists()

    def _require_same(self, names: list[str], made_from: Mapping[str, Any]) -> None:
        for name in filter(self._has, names):
            if name not in self._results.curves:
                reason = f"and {Sweep.FILE_NAME} does not say how it was made"
                self._store.refuse([name], reason)
            stored = {**made_from, **self._results.curves[name].made_from}
            stored["the scorer's code"] = provenance.upgraded_code(
                stored["the scorer's code"], lambda: self._statistics
            )
            advice = f"To have that curve made again, delete {name}."
            self._store.require_same(stored, {**stored, **made_from}, advice)

    def _measure(self, layer: str, jobs: list[_Job], bar: progress.Progress) -> None:
        setup, group, keep = self._setup, self._layers[layer], self._statistics.keep
        counts = sweep_counts(group.width, self._max_fraction, self._points)
        distinct = sorted(set(counts))
        by_scorer = [list(x) for _, x in itertools.groupby(jobs, lambda j: j.scorer)]
        series = [
            CutSeries(
                [
                    selection.without_lowest(keep, group, same[0].scores, k)
                    for k in distinct
                ],
                [job.repair for job in same],
            )
            for same in by_scorer
        ]
        evaluator = CutEvaluator(setup.structure, [group], setup.collector.task)
        subsets = [setup.examples[name] for name in _EVALUATED]
        results = evaluator.evaluate(self._statistics, subsets, series, bar.advance)
        for same, figures in zip(by_scorer, results, strict=True):
            for index, job in enumerate(same):
                points = [
                    self._point(layer, job, k, figures[:, distinct.index(k), index])
                    for k in counts
                ]
                curve = Curve(job.made_from, points, self._dataset())
                self._results.curves[job.pickle_name] = curve

    def _save(self, jobs: list[_Job]) -> None:
        # The record goes first: a pickle without its record could not be trusted.
        self._store.save(self._results)
        for job in jobs:
            points = self._results.curves[job.pickle_name].points
            columns = [[getattr(p, x) for p in points] for x in sweep_table.FIGURES]
            content = pickle.dumps(tuple(columns), _PICKLE_PROTOCOL)
            files.write(self._store.folder / job.pickle_name, content)

    def _dataset(self) -> str:
        datasets, info = self._setup.datasets, self._setup.datasets.info
        counts = [datasets.parts[f"dataset_{x}"].count for x in ("train", "test")]
        return files.digest(
            [info.name, info.image_shape, info.scaling, info.class_names, counts]
        )

    def _point(
        self, layer: str, job: _Job, count: int, figures: np.ndarray
    ) -> sweep_table.Point:
        return sweep_table.Point(
            layer=layer,
            method=registry.scorer_name(job.scorer),
            repair=job.repair,
            val_size=self._sampling.val_size,
            seed=self._sampling.seed,
            units=self._layers[layer].width,
            count=count,
            **dict(zip(sweep_table.FIGURES, figures.ravel().tolist(), strict=True)),
        )


def pickle_name(val_size: int, layer: str, method: str, repair: str) -> str:
    """The file name of a curve. The `/` in a nested layer's name becomes `%2F`."""
    ending = {"none": False, "mean": True}.get(repair, repair)
    name = f"{val_size}-{layer}-{method}-{ending}"
    return f"{urllib.parse.quote(name, safe='')}.pickle"
