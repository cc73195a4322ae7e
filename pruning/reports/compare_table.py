"""`compare.csv`: one row for each pruned model of a comparison."""

import dataclasses

FILE = "compare.csv"
RECORD = "compare.json"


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
