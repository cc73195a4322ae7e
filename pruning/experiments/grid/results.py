"""A comparison's folder: what it holds already, and what each cell adds."""

import dataclasses
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any

from unitprune.experiments.common import provenance
from unitprune.experiments.common.store import Store
from unitprune.experiments.grid.runner import Figures
from unitprune.reports.compare_table import (
    UNPRUNED,
    Cell,
    Comparison,
    CorrelationRow,
    Network,
    Row,
)
from unitprune.utils import files

_PLANS = "plans"


class Results:
    """Refuses a folder whose rows were made from anything else. Nothing is written.

    A later start may add networks, methods and lengths, or leave some out.

    Args:
        store: The folder.
        networks: Those asked for, by name.
        settings: All else that the rows depend on.

    Attributes:
        names: For each network, the name that it has in the folder. One that has
            moved keeps its first.
    """

    def __init__(
        self,
        store: Store[Comparison],
        networks: Mapping[str, Network],
        settings: Mapping[str, Any],
    ) -> None:
        self._store, self._record = store, store.record or Comparison({}, [])
        record = self._record
        stored = record.made_from if record.rows or record.correlations else {}
        record.networks = record.networks if stored else {}
        settings = {**stored, **provenance.plain(settings)}
        store.require_same({**settings, **stored}, settings)
        record.made_from = settings
        self.names = self._recognize(networks)
        self._cells = {row.cell for row in record.rows}

    def _recognize(self, networks: Mapping[str, Network]) -> dict[str, str]:
        record, given = self._record, dict[str, str]()
        for name, network in networks.items():
            if (twin := given.setdefault(network.weights, name)) != name:
                raise ValueError(
                    f"{twin} and {name} have the same weights, and would count as two "
                    "networks. Train each with a `train_model.seed` of its own."
                )
        if "" in record.networks and record.networks[""].weights in given:
            record.rename("", given[record.networks[""].weights])  # From version 1.
        known = {each.weights: name for name, each in record.networks.items()}
        names = {name: known.get(x.weights, name) for name, x in networks.items()}
        for name, network in networks.items():
            is_new = network.weights not in known
            if is_new and (name in record.networks or known.keys() - given.keys()):
                advice = "To add a network, list the earlier ones too."
                key = "the model's weights"
                self._store.require_same({key: None}, {key: network.weights}, advice)
            earlier = record.networks.get(names[name], network)
            key = "the architecture"
            self._store.require_same(
                {key: earlier.architecture}, {key: network.architecture}
            )
        record.networks.update({names[name]: each for name, each in networks.items()})
        return names

    def missing(self, cells: Sequence[Cell]) -> list[Cell]:
        """The cells that have no row. Any seed's row serves for a whole network."""
        measured = {x.network for x in self._cells if x.method == UNPRUNED}
        return [
            cell
            for cell in cells
            if cell not in self._cells
            and not (cell.method == UNPRUNED and cell.network in measured)
        ]

    def has_correlations(self, network: str, seed: int, methods: Sequence[str]) -> bool:
        """Whether all these scorers have been compared with the oracle."""
        done = {(x.network, x.seed, x.method) for x in self._record.correlations}
        return all((network, seed, method) in done for method in methods)

    def add(self, cell: Cell, figures: Figures, plan: str) -> None:
        """Saves a cell. Its plan goes first, so that no row lacks one."""
        number = list(self._record.networks).index(cell.network)
        parts = [f"network{number}", f"seed{cell.seed}", cell.method]
        if cell.method != UNPRUNED:  # No repair or training changes a plan.
            parts += [cell.allocation, f"{cell.keep_macs!r}"]
        path = f"{_PLANS}/{urllib.parse.quote('-'.join(parts), safe='')}.json"
        with files.writing(self._store.folder / _PLANS):
            (self._store.folder / _PLANS).mkdir(exist_ok=True)
        files.write(self._store.folder / path, plan)
        fields = {**dataclasses.asdict(cell), **figures._asdict()}
        self._record.rows.append(Row(**fields, plan=path))
        self._cells.add(cell)
        self.save()

    def add_correlations(self, rows: Sequence[CorrelationRow]) -> None:
        """Saves those that are new."""
        self._record.correlations += [
            x for x in rows if not self.has_correlations(x.network, x.seed, [x.method])
        ]
        self.save()

    def save(self, order: Sequence[Cell] = ()) -> None:
        """Writes the tables. The rows of these cells get their order, and go last."""
        places = {cell: place for place, cell in enumerate(order)}
        self._record.rows.sort(key=lambda row: places.get(row.cell, -1))
        self._record.correlations.sort(key=lambda row: (row.network, row.seed))
        self._store.save(self._record)
