"""A search's episodes: the state after each, and the tables made from that."""

import dataclasses
import json
import logging
import math
import pathlib

import numpy as np

from unitprune.amc import Agent, Episode, checkpoints
from unitprune.reports import amc_table, records
from unitprune.reports.amc_table import FtRow, Row
from unitprune.training.summaries import Summaries
from unitprune.utils import files, storage

_PREVIOUS_STATE = "search.previous.npz"

_log = logging.getLogger(__name__)


def saved_states(folder: pathlib.Path) -> list[pathlib.Path]:
    """A folder's state files, the newest first."""
    paths = folder / amc_table.STATE, folder / _PREVIOUS_STATE
    return [path for path in paths if path.exists()]


class Episodes:
    """The episodes in a folder. It restores the agent to the end of the last one.

    An episode counts once `search.npz` has it, so a kill loses at most the one
    under way, which then runs again just as it would have. The state before it stays
    too, in case that file is damaged.

    Attributes:
        rows: The episodes so far.
    """

    def __init__(self, folder: pathlib.Path, agent: Agent) -> None:
        self._folder, self._agent = folder, agent
        self.rows: list[Row] = []
        self._ft_rows: list[FtRow] = []
        self._whole_state: pathlib.Path | None = None
        self._summaries: Summaries | None = None
        paths = saved_states(folder)
        for path in paths:
            try:
                self._restore(path)
                break
            except ValueError as error:
                if path == paths[-1]:
                    raise
                _log.warning("%s The search goes on from the episode before.", error)

    @property
    def best(self) -> Row:
        """The first episode with the highest reward."""
        return max(self.rows, key=lambda row: row.reward)

    def add(self, episode: Episode, save_all: bool) -> None:
        """Records the episode that has just ended."""
        number, env = len(self.rows), self._agent.env
        is_best = not self.rows or episode.reward > self.best.reward
        name = ""
        if is_best or save_all:
            name = f"{'BEST_' * is_best}adc_episode_{number:03d}{checkpoints.SUFFIX}"
            checkpoints.save_checkpoint(env, self._folder / name)
        model = env.masked_model
        all_weights = model.kernel_weights(model.structure.keep_all())
        row = Row(
            episode=number,
            top1=episode.performance.top1,
            reward=episode.reward,
            total_macs=episode.performance.macs,
            normalized_macs=100 * episode.performance.density,
            normalized_nnz=100 * (episode.kernel_weights / all_weights),
            ckpt_name=name,
            action_history=json.dumps(episode.achieved),
            agent_action_history=json.dumps(episode.requested),
            performance=json.dumps(episode.densities),
        )
        self.rows.append(row)
        self._ft_rows += [FtRow(number, json.dumps(each)) for each in episode.ft_top1]
        self._summarise(number, episode)
        self._save_state()
        self.write_tables()

    def write_tables(self) -> None:
        """Writes the CSV files."""
        files.write(self._folder / amc_table.FILE, records.to_csv(Row, self.rows))
        ft_table = records.to_csv(FtRow, self._ft_rows)
        files.write(self._folder / amc_table.FT_FILE, ft_table)

    def _restore(self, path: pathlib.Path) -> None:
        state = storage.load_state(path)
        rows, ft_rows = json.loads(state["rows"].tobytes())
        self.rows = [Row(*row) for row in rows]
        self._ft_rows = [FtRow(*row) for row in ft_rows]
        self._agent.set_state(state)
        self._whole_state = path

    def _save_state(self) -> None:
        tables = [list(map(dataclasses.astuple, x)) for x in (self.rows, self._ft_rows)]
        rows = np.frombuffer(json.dumps(tables).encode(), np.uint8)
        state = {**self._agent.get_state(), "rows": rows}
        if self._whole_state is not None:
            self._whole_state.replace(self._folder / _PREVIOUS_STATE)
        self._whole_state = self._folder / amc_table.STATE
        storage.save_state(self._whole_state, state)

    def _summarise(self, number: int, episode: Episode) -> None:
        summaries = self._summaries = self._summaries or Summaries(self._folder / "tb")
        first, result = number * len(episode.requested), episode.performance
        for step, action in enumerate(episode.requested, start=first):
            summaries.scalars(step, {"Performance/Validation/requested_action": action})
        figures = {
            "Loss": result.loss,
            "Top1": result.top1,
            "Top5": result.top5,
            "reward": episode.reward,
            "total_macs": result.macs,
            "macs_normalized": 100 * result.density,
            "log(total_macs)": math.log(result.macs),
            "total_nnz": episode.kernel_weights,
        }
        for tag, value in figures.items():
            summaries.scalars(number, {f"Performance/EpisodeEnd/{tag}": float(value)})
        summaries.flush()
