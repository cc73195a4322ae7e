"""The results of a comparison: `compare.json`, and the tables made from it."""

import dataclasses
from typing import Any

from unitprune.reports import records
from unitprune.utils import storage

FILE = "compare.csv"
CORRELATIONS_FILE = "correlations.csv"
# The `method` of a network's own row.
UNPRUNED = "unpruned"
RETRAININGS = ("finetune", "scratch", "rewind")


@dataclasses.dataclass(frozen=True)
class Cell:
    """A model that a comparison asks for. `Row` describes the fields."""

    method: str
    allocation: str
    repair: str
    keep_macs: float
    seed: int
    network: str
    finetune_epochs: int
    retraining: str

    @classmethod
    def unpruned(cls, network: str, seed: int) -> "Cell":
        """A network as it is."""
        return cls(UNPRUNED, "none", "none", 1.0, seed, network, 0, "none")


def _since_2(default: Any) -> Any:
    """A column that version 1 of the table lacks."""
    metadata = {"since": 2, "may_be_empty": default == ""}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Row:
    """A model that the scorer `method` pruned to a share `keep_macs` of its MACs.

    Attributes:
        network: The trained network, by the path that it was given as.
        finetune_epochs: For how long it then trained.
        retraining: From which weights: one of `RETRAININGS`, or "none".
        plan: The path of its plan, within the comparison's folder.
    """

    method: str
    allocation: str
    repair: str
    keep_macs: float
    seed: int
    macs: int
    params: int
    test_loss: float
    test_acc: float
    network: str = _since_2("")
    finetune_epochs: int = _since_2(0)
    retraining: str = _since_2("none")
    plan: str = _since_2("")

    @property
    def cell(self) -> Cell:
        """What was asked for."""
        return Cell(*(getattr(self, field.name) for field in dataclasses.fields(Cell)))


@dataclasses.dataclass(frozen=True)
class CorrelationRow:
    """A scorer's rank correlations with the oracle, on one network."""

    method: str
    network: str
    seed: int
    within_layers: float
    overall: float


@dataclasses.dataclass(frozen=True)
class Network:
    """Digests of a trained network. `training` is of its settings without the seed."""

    weights: str
    architecture: str
    training: str


@dataclasses.dataclass
class Comparison(storage.Record):
    """A folder's rows, with all that they depend on."""

    FILE_NAME = "compare.json"
    VERSION = 2
    made_from: dict[str, Any]
    rows: list[Row]
    networks: dict[str, Network] = dataclasses.field(default_factory=dict)
    correlations: list[CorrelationRow] = dataclasses.field(default_factory=list)

    @classmethod
    def upgraded(cls, content: dict[str, Any]) -> dict[str, Any]:
        """Version 1 had one network, with no name, among its settings."""
        if content["version"] == 1 and isinstance(content.get("made_from"), dict):
            keys = {
                "weights": "the model's weights",
                "architecture": "the architecture",
            }
            found = {k: content["made_from"].pop(old, "") for k, old in keys.items()}
            content["networks"] = {"": {**found, "training": ""}}
        return content

    def rename(self, old: str, new: str) -> None:
        """Gives a network another name."""
        self.networks[new] = self.networks.pop(old)
        self.rows = [
            dataclasses.replace(row, network=new) if row.network == old else row
            for row in self.rows
        ]

    def tables(self) -> dict[str, str]:
        found = {FILE: records.to_csv(Row, self.rows)}
        if self.correlations:
            found[CORRELATIONS_FILE] = records.to_csv(CorrelationRow, self.correlations)
        return found
