"""A search's folder: its state after each episode, and the tables made from that."""

import json
import logging
import math
import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from unitprune.amc import Agent, AmcEnv, Episode, checkpoints
from unitprune.experiments.common import outdir, provenance
from unitprune.models import model_files, run_folder
from unitprune.reports import amc_table, records
from unitprune.reports.amc_table import FtRow, Row
from unitprune.training.summaries import Summaries
from unitprune.utils import files

_STATE = "search.npz"
_PREVIOUS = "search.previous.npz"
_VERSION = 1

_log = logging.getLogger(__name__)


def _states(folder: pathlib.Path) -> list[pathlib.Path]:
    return [folder / name for name in (_STATE, _PREVIOUS) if (folder / name).exists()]


def _read_state(folder: pathlib.Path) -> tuple[pathlib.Path, dict[str, np.ndarray]]:
    """The newest state that is whole, and its file."""
    *newer, oldest = _states(folder)
    for path in newer:
        try:
            return path, files.from_npz(path, _VERSION, path)
        except ValueError as error:
            _log.warning("%s The search goes on from the episode before.", error)
    return oldest, files.from_npz(oldest, _VERSION, oldest)


class Store:
    """Opens a search in a claimed folder, or refuses one with other settings.

    An episode counts once `search.npz` has it, so a kill loses at most the one
    under way, which then runs again just as it would have. The state before it stays
    too, in case that file is damaged.

    Attributes:
        rows: The episodes so far.
    """

    def __init__(self, folder: pathlib.Path, settings: Mapping[str, Any]) -> None:
        self._folder, self._settings = folder, provenance.plain(settings)
        self.rows: list[Row] = []
        self._ft_rows: list[FtRow] = []
        self._state: dict[str, np.ndarray] = {}
        self._saved: pathlib.Path | None = None
        with outdir.stored(
            folder, outdir.AMC_RECORD, amc_table.FILE, _VERSION
        ) as content:
            earlier = dict(content["settings"]) if content else None
        if earlier is None:
            results = [run_folder.MODEL, run_folder.PLAN, run_folder.INITIAL, _STATE]
            outdir.refuse_results(folder, results, f"but no {outdir.AMC_RECORD}")
        elif not _states(folder):
            outdir.refuse_results(
                folder, [amc_table.FILE], f"but no {_STATE} to resume from"
            )
        elif changes := provenance.differences(earlier, self._settings):
            raise ValueError(
                f"{folder} holds a search with other settings: {changes}. Use its "
                "settings, or another --outdir."
            )
        else:
            self._saved, self._state = _read_state(folder)
            rows, ft_rows = json.loads(self._state["rows"].tobytes())
            self.rows = [Row(*row) for row in rows]
            self._ft_rows = [FtRow(*row) for row in ft_rows]

    @staticmethod
    def heatup_episodes(folder: pathlib.Path) -> int | None:
        """That of a folder's search, which stays if the search is lengthened."""
        if not _states(folder):
            return None
        with outdir.stored(
            folder, outdir.AMC_RECORD, amc_table.FILE, _VERSION
        ) as content:
            return int(content["settings"]["heatup_episodes"])

    @property
    def best(self) -> Row:
        """The first episode with the highest reward."""
        return max(self.rows, key=lambda row: row.reward)

    def begin(self, env: AmcEnv, agent: Agent) -> None:
        """Describes a new search, or restores the agent of the one that is there."""
        self._env, self._agent = env, agent
        self._summaries = Summaries(self._folder / "tb")
        if self._state:
            agent.set_state(self._state)
            return self._write_tables()
        content = {"settings": self._settings, "layers": env.layers}
        files.write(self._folder / outdir.AMC_RECORD, files.to_json(content, _VERSION))
        model_files.save_model(
            env.workbench.structure.model, self._folder / run_folder.INITIAL
        )

    def add(self, episode: Episode, save_all: bool) -> None:
        """Records the episode that has just ended."""
        number, result, bench = len(self.rows), episode.performance, self._env.workbench
        is_best = not self.rows or episode.reward > self.best.reward
        name = f"{'BEST_' * is_best}adc_episode_{number:03d}{checkpoints.SUFFIX}"
        if is_best or save_all:
            checkpoints.save_checkpoint(self._env, self._folder / name)
        share = episode.kernel_weights / bench.kernel_weights(
            bench.structure.keep_all()
        )
        histories = episode.achieved, episode.requested, episode.densities
        figures = (
            result.top1,
            episode.reward,
            result.macs,
            100 * result.density,
            100 * share,
        )
        self.rows.append(
            Row(
                number,
                *figures,
                name if is_best or save_all else "",
                *map(json.dumps, histories),
            )
        )
        self._ft_rows += [FtRow(number, json.dumps(each)) for each in episode.ft_top1]
        self._summarise(number, episode)
        tables = [
            [list(vars(row).values()) for row in x] for x in (self.rows, self._ft_rows)
        ]
        rows = np.frombuffer(json.dumps(tables).encode(), np.uint8)
        state = {**self._agent.get_state(), "rows": rows}
        if self._saved is not None:
            self._saved.replace(self._folder / _PREVIOUS)
        self._saved = self._folder / _STATE
        files.write(self._saved, files.to_npz(state, _VERSION))
        self._write_tables()

    def _write_tables(self) -> None:
        files.write(self._folder / amc_table.FILE, records.to_csv(Row, self.rows))
        files.write(
            self._folder / amc_table.FT_FILE, records.to_csv(FtRow, self._ft_rows)
        )

    def _summarise(self, number: int, episode: Episode) -> None:
        first, result = number * len(episode.requested), episode.performance
        for step, action in enumerate(episode.requested, start=first):
            self._summaries.scalars(
                step, {"Performance/Validation/requested_action": action}
            )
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
        self._summaries.scalars(
            number,
            {f"Performance/EpisodeEnd/{tag}": float(x) for tag, x in figures.items()},
        )
        self._summaries.flush()
