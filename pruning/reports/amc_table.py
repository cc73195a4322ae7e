"""The results of a search: `amc.json`, and the rows of its three tables."""

import dataclasses
import json
from typing import Any

from unitprune.utils import storage

RECORD = "amc.json"
FILE = "amc.csv"
FT_FILE = "ft_top1.csv"
FINAL_FILE = "ft_results.csv"
STATE = "search.npz"


@dataclasses.dataclass
class Search(storage.Record):
    """A search's settings, and the layers that its episodes visit."""

    FILE_NAME = RECORD
    settings: dict[str, Any]
    layers: list[str]

    def __post_init__(self) -> None:
        # Version 0.1.0 had a second name for this method.
        if self.settings.get("pruning_method") == "stochastic-l1-rank":
            self.settings["pruning_method"] = "l1-rank"


@dataclasses.dataclass(frozen=True)
class Row:
    """One episode. Accuracy and the normalised figures are in percent.

    The last three are JSON: the achieved actions, the agent's own, and the share
    of each layer's MACs that remains.
    """

    episode: int
    top1: float
    reward: float
    total_macs: int
    normalized_macs: float
    normalized_nnz: float
    ckpt_name: str = dataclasses.field(metadata={"may_be_empty": True})
    action_history: str
    agent_action_history: str
    performance: str

    def __post_init__(self) -> None:
        try:
            valid = all(0 <= x <= 1 for x in self.achieved)
        except (RecursionError, TypeError, ValueError):
            valid = False
        if not valid:
            raise ValueError("`action_history` must be a JSON list of shares.")

    @property
    def achieved(self) -> list[float]:
        """The share of each group that was removed."""
        return json.loads(self.action_history)


@dataclasses.dataclass(frozen=True)
class FtRow:
    """One reward, with the accuracy after each epoch of fine-tuning, as JSON."""

    episode: int
    ft_top1_list: str


@dataclasses.dataclass(frozen=True)
class FinalRow:
    """The fine-tuned best model, on the test split."""

    dir: str
    name: str
    macs: int
    search_top1: float
    top1: float
    top5: float
    loss: float
