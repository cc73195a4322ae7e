"""What a comparison is asked to measure: its networks, and the cells of its grid."""

import dataclasses
import itertools
import os
import pathlib
from collections.abc import Sequence
from typing import Any

from unitprune.experiments.common import provenance
from unitprune.experiments.common.setup import Setup
from unitprune.methods.allocation.budget import read_shares
from unitprune.methods.allocation.problem import ALLOCATIONS
from unitprune.methods.repair.registry import repair_name
from unitprune.methods.scoring import registry
from unitprune.models import model_load, remote, run_folder
from unitprune.reports.compare_table import RETRAININGS, Cell, Network
from unitprune.utils import checks, files

Method = tuple[registry.Scorer, str]


@dataclasses.dataclass(frozen=True)
class Axes:
    """The grid's axes other than its networks, checked."""

    methods: Sequence[Method]
    repairs: Sequence[str]
    budgets: Sequence[float]
    seeds: Sequence[int]
    lengths: Sequence[int]
    retrainings: Sequence[str]

    @classmethod
    def read(
        cls,
        scorers: Any,
        allocations: Any,
        repairs: Any,
        budgets: Any,
        seeds: Any,
        finetune_epochs: Any,
        retrainings: Any,
    ) -> "Axes":
        """From the arguments of `compare_methods`."""
        checks.lists(scorers=scorers, allocations=allocations, repairs=repairs)
        checks.lists(seeds=seeds, retrainings=retrainings)
        is_one = checks.is_integer(finetune_epochs)
        lengths = [finetune_epochs] if is_one else finetune_epochs
        checks.lists(finetune_epochs=lengths)
        for seed in seeds:
            checks.seed(seed)
        for epochs in lengths:
            checks.integers(0, finetune_epochs=epochs)
        for retraining in retrainings:
            checks.choice("retraining", retraining, RETRAININGS)
        if not any(lengths) and set(retrainings) != {"finetune"}:
            raise ValueError(
                f"`retrainings` is {list(retrainings)}, but `finetune_epochs`, which "
                "is the length of them all, has only 0. Add a length."
            )
        return cls(
            _read_methods(scorers, allocations),
            list(map(repair_name, repairs)),
            read_shares("budgets", budgets),
            seeds,
            lengths,
            retrainings,
        )

    @property
    def scorers(self) -> dict[str, registry.Scorer]:
        """The scorers, by their names."""
        return {registry.scorer_name(scorer): scorer for scorer, _ in self.methods}

    def cells(self, network: str) -> list[Cell]:
        """One network's cells. Those that share an analysis or a cut are adjacent."""
        found = []
        for seed, (
            scorer,
            allocation,
        ), share, repair, epochs, retraining in itertools.product(
            *(self.seeds, self.methods, self.budgets),
            *(self.repairs, self.lengths, self.retrainings),
        ):
            retraining = retraining if epochs else "none"
            # New weights would undo any repair.
            repair = "none" if retraining in ("scratch", "rewind") else repair
            method = registry.scorer_name(scorer), allocation, repair
            found.append(Cell(*method, share, seed, network, epochs, retraining))
        return list(dict.fromkeys(found))


def _read_methods(entries: Sequence[Any], allocations: Sequence[Any]) -> list[Method]:
    listed: list[Any] = []
    for entry in entries:
        is_pair = isinstance(entry, list | tuple)
        listed += [entry] if is_pair else [(entry, each) for each in allocations]
    pairs = checks.pairs("scorers", listed, "[('lamp', 'global')]")
    found = registry.distinct_scorers("scorers", [scorer for scorer, _ in pairs])
    names = [ALLOCATIONS.name_of(allocation) for _, allocation in pairs]
    return list(zip(found, names, strict=True))


def read_paths(model_dir: Any) -> dict[str, str]:
    """Each network's full path, by the name that its rows get: the path as given."""
    listed = model_dir if isinstance(model_dir, list | tuple) else [model_dir]
    checks.lists(model_dir=listed)
    paths = {}
    for each in listed:
        checks.paths(model_dir=each)
        is_local = not remote.is_remote(each)
        name = pathlib.Path(each).as_posix() if is_local else os.fspath(each)
        paths[name] = os.path.abspath(os.path.expanduser(each)) if is_local else name
    return paths


def require_one_dataset(paths: dict[str, str]) -> None:
    """Refuses networks whose run folders show that they were trained on other data."""
    kinds: dict[str, tuple[str, run_folder.RunRecord]] = {}
    for name, path in paths.items():
        if record := model_load.Stored.find(path).record:
            info = record.dataset
            key = [info.image_shape, info.scaling, record.settings.get("the data")]
            kinds.setdefault(files.digest(key), (name, record))
    if len(kinds) > 1:
        first, second, *_ = (
            f"{name} on {record.dataset.name} (shape {record.dataset.image_shape}, "
            f"scaling {record.dataset.scaling})"
            for name, record in kinds.values()
        )
        raise ValueError(
            f"The networks of one comparison need the same dataset, but they were "
            f"trained on different data: {first}, and {second}. Give each dataset a "
            "comparison of its own."
        )


def describe_network(path: str, setup: Setup) -> Network:
    """What tells a network from others, and from those that differ only in seed."""
    record = model_load.Stored.find(path).record
    settings = dict(record.settings) if record else {}
    for key in ("seed", "the model's weights"):
        settings.pop(key, None)
    return Network(
        provenance.weights(setup.model),
        provenance.architecture(setup.structure.network),
        files.digest([settings]),
    )
