"""Measures the cells of a comparison, in whichever process it is given to."""

import dataclasses
import functools
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras

from unitprune.experiments.common.setup import Options, Setup, prepare
from unitprune.experiments.grid import retraining
from unitprune.graph.groups.structure import Structure
from unitprune.graph.surgery import planning, shrink
from unitprune.graph.surgery.plan import Plan
from unitprune.methods.allocation.budget import Budget
from unitprune.methods.allocation.decisions import Candidates
from unitprune.methods.evaluation import assessment
from unitprune.methods.evaluation.evaluator import Evaluator
from unitprune.methods.planner import Planner
from unitprune.methods.scoring import correlation, registry
from unitprune.methods.scoring.layer_choice import free_groups
from unitprune.methods.statistics.cache import Statistics
from unitprune.models import model_load, run_folder
from unitprune.reports.compare_table import UNPRUNED, Cell, CorrelationRow


class Figures(NamedTuple):
    """What was measured in a cell."""

    macs: int
    params: int
    test_loss: float
    test_acc: float


@dataclasses.dataclass
class Runner:
    """Holds all that a cell needs, so that it can be pickled for a worker.

    It keeps the analysis of the last network and seed, for the cells that follow.

    Attributes:
        paths: The networks, by their names.
        scorers: By their names.
        optimizers: For each retraining and its epochs, an optimizer's class and config.
        loss: Of retraining, or None.
    """

    paths: dict[str, str]
    scorers: Mapping[str, registry.Scorer]
    dataset_name: Any
    data_options: Options
    model_options: Options
    exclude: Sequence[str]
    round_to: int | None
    optimizers: dict[tuple[str, int], Any] = dataclasses.field(default_factory=dict)
    loss: Any = None

    def __post_init__(self) -> None:
        self._last: tuple[tuple[str, int], Trial] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last": None}

    def rename(self, names: Mapping[str, str]) -> None:
        """Gives the networks other names."""
        self.paths = {names[name]: path for name, path in self.paths.items()}

    def trial(self, network: str, seed: int) -> "Trial":
        """A network with the data of a seed."""
        key = self.paths[network], seed
        if self._last is None or self._last[0] != key:
            self._last = None  # Frees the memory first.
            options = self.data_options, self.model_options
            setup = prepare(self.dataset_name, *key, *options, quiet=True)
            self._last = key, Trial(setup, self.exclude, self.round_to)
        return self._last[1]

    def measure(self, cell: Cell) -> tuple[Figures, str]:
        """A cell's figures, and its plan as JSON."""
        trial = self.trial(cell.network, cell.seed)
        structure, plan = trial.setup.structure, trial.setup.plan()
        if cell.method != UNPRUNED:
            scorer = self.scorers[cell.method]
            structure, plan = trial.cut(
                scorer, cell.allocation, cell.repair, cell.keep_macs
            )
        if cell.finetune_epochs:
            structure = self._retrained(cell, trial.setup, structure, plan)
        evaluate = Evaluator(structure.network, trial.setup.collector.task)
        loss, accuracy, _ = evaluate(trial.setup.examples["subset_test"])
        return Figures(*assessment.sizes(structure), loss, accuracy), plan.to_json()

    def _retrained(
        self, cell: Cell, setup: Setup, pruned: Structure, plan: Plan
    ) -> Structure:
        keras.utils.set_random_seed(cell.seed)
        if cell.retraining == "scratch":
            start = retraining.reinitialized(pruned, cell.seed)
        elif cell.retraining == "rewind":
            start = retraining.rewound(self.initial_path(cell.network), setup, plan)
        else:
            start = shrink.copy(pruned)
        kind, config = self.optimizers[cell.retraining, cell.finetune_epochs]
        optimizer = kind.from_config(dict(config))
        retraining.train(start, setup, optimizer, self.loss, cell.finetune_epochs)
        return start

    def initial_path(self, network: str) -> pathlib.Path:
        """The file with a network's weights from before its training."""
        stored = model_load.Stored.find(self.paths[network])
        if stored.record is None or (
            stored.is_file and stored.record.command != "train"
        ):
            raise ValueError(
                f"Rewinding needs the weights from before training, and {network} has "
                "none of its shape. Give its run folder as `model_dir`."
            )
        return stored.path.parent / run_folder.INITIAL

    def correlate(self, job: tuple[str, int]) -> list[CorrelationRow]:
        """Each scorer's rank correlation with the oracle, for a network and a seed."""
        network, seed = job
        statistics = self.trial(network, seed).statistics()
        return [
            CorrelationRow(
                name, network, seed, *correlation.with_oracle(each, statistics)
            )
            for name, each in self.scorers.items()
        ]


class Trial:
    """One network and seed, whose analysis serves all methods.

    Attributes:
        setup: The network, with the biases that a repair needs.
        groups: Those that may lose units.
        budget: Their options.
    """

    def __init__(
        self, setup: Setup, exclude: Sequence[str], round_to: int | None
    ) -> None:
        self.setup = setup.with_biases(free_groups(setup.structure, exclude))
        structure = self.setup.structure
        self.groups = free_groups(structure, exclude)
        self.budget = Budget(structure, Candidates(self.groups), "macs", round_to)
        self.cut = functools.lru_cache(1)(self._cut)

    def statistics(self) -> Statistics:
        """Those of all its groups, on the whole scoring subset."""
        setup = self.setup
        return Statistics(setup.collector, self.groups, setup.datasets.sampling.seed)

    @functools.cached_property
    def _planner(self) -> Planner:
        setup, examples = self.setup, self.setup.examples["subset_val"]
        (sample,) = examples.chunks(examples.size())
        task, seed = setup.collector.task, setup.datasets.sampling.seed
        return Planner(setup.structure, Candidates(self.groups), sample, task, seed)

    def _cut(
        self, scorer: registry.Scorer, allocation: str, repair: str, share: float
    ) -> tuple[Structure, Plan]:
        edits = self._planner.choose(self.budget, share, scorer, allocation)
        rebuilt = self._planner.cut(edits, repair)
        plan = planning.plan_of_rebuilt(rebuilt, self.setup.added_biases)
        return rebuilt.structure, plan
