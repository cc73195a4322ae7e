"""The plot of AMC searches: the reward by episode, and the best widths."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from unitprune.reports import plots
from unitprune.reports.amc_table import Row
from unitprune.utils import files

_MOST_NAMED = 60


def plot_searches(
    searches: Mapping[str, Sequence[Row]], layers: Sequence[str], path: files.PathLike
) -> None:
    """Saves a .png or .pdf file. `layers` names the steps, if they are known."""
    plots.save(lambda: _draw(searches, layers), path)


def _draw(searches: Mapping[str, Sequence[Row]], layers: Sequence[str]) -> Figure:
    figure = Figure((10, 7), layout="constrained")
    top, bottom = figure.subplots(2)
    for index, (name, rows) in enumerate(searches.items()):
        rows, colour = sorted(rows, key=lambda row: row.episode), f"C{index}"
        episodes, rewards = [x.episode for x in rows], [x.reward for x in rows]
        best = max(rows, key=lambda row: row.reward)
        top.plot(episodes, rewards, ".", color=colour, alpha=0.4, markersize=4)
        top.step(episodes, np.maximum.accumulate(rewards), colour, where="post")
        width = 0.8 / len(searches)
        bottom.bar(
            np.arange(len(best.achieved)) + (index + 0.5) * width - 0.4,
            [100 * (1 - share) for share in best.achieved],
            width,
            color=colour,
            label=f"{name}: episode {best.episode}, {best.top1:.1f}% top-1, "
            f"{best.normalized_macs:.1f}% of the MACs",
        )
    top.set(
        xlabel="Episode", ylabel="Reward", title="Each episode, and the best so far"
    )
    top.grid(alpha=0.3)
    bottom.set(
        ylabel="Units kept (%)", ylim=(0, 105), title="The best episode's widths"
    )
    if 0 < len(layers) <= _MOST_NAMED:
        bottom.set_xticks(range(len(layers)), layers, rotation=90)
    else:
        bottom.set_xlabel("Step")
    figure.legend(loc="outside lower center", frameon=False)
    return figure
