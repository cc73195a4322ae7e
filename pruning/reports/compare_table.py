"""The results of a comparison: `compare.json`, and `compare.csv` made from it."""

import dataclasses
from typing import Any

from unitprune.reports import records
from unitprune.utils import storage

FILE = "compare.csv"


@dataclasses.dataclass(frozen=True)
class Row:
    """A model that one method pruned to a share `keep_macs` of its MACs."""

    method: str
    allocation: str
    repair: str
    keep_macs: float
    seed: int
    macs: int
    params: int
    test_loss: float
    test_acc: float

    @property
    def key(self) -> tuple[str, str, str, float, int]:
        """The fields that say which model was asked for."""
        return self.method, self.allocation, self.repair, self.keep_macs, self.seed


@dataclasses.dataclass
class Comparison(storage.Record):
    """A folder's rows, with all that they depend on."""

    FILE_NAME = "compare.json"
    made_from: dict[str, Any]
    rows: list[Row]

    def tables(self) -> dict[str, str]:
        return {FILE: records.to_csv(Row, self.rows)}
