"""`tradeoff()`: what several budgets would cost and gain, so that none is a guess."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from unitprune.methods.allocation.budget import read_shares
from unitprune.oneshot import call
from unitprune.oneshot.result import Result
from unitprune.reports.tradeoff_report import TradeoffReport

_USUAL_SHARES = (0.8, 0.65, 0.5, 0.35, 0.2)


@dataclasses.dataclass(frozen=True, repr=False)
class Tradeoff(TradeoffReport):
    """Pruned models at several budgets. It prints as a table, and saves with a chart.

    Attributes:
        results: The `Result` behind each row, ready to use.
    """

    results: Sequence[Result] = ()


def tradeoff(
    model: keras.Model,
    data: Any,
    validation_data: Any = None,
    *,
    keep_macs: Sequence[float] | None = None,
    **options: Any,
) -> Tradeoff:
    """Prunes a model to about five budgets, from one analysis.

    Args:
        model: A trained model, which is left untouched.
        data: As for `prune`.
        validation_data: Labelled examples on which each row gives the metric.
        keep_macs: The shares of the MACs to try. By default five from 0.8 to 0.2, moved
            up as far as is needed to bring them within reach.
        **options: Any others of `prune`'s, apart from its budgets.
    """
    if given := sorted(
        set(options)
        & {"keep_params", "keep_units", "max_drop", "speedup", "max_flash", "max_ram"}
    ):
        raise ValueError(f"`tradeoff` varies `keep_macs`, so leave out `{given[0]}`.")
    shares: Any = (
        _usual_shares if keep_macs is None else read_shares("keep_macs", keep_macs)
    )
    results = call.prune(
        model, data, keep_macs=shares, validation_data=validation_data, **options
    )
    reports = [result.report for result in results]
    return Tradeoff(reports, results)


def _usual_shares(least: float) -> list[float]:
    """Clear of the least share, at which hardly anything of a model is left."""
    lowest = least + 0.1 * (1 - least)
    if lowest <= _USUAL_SHARES[-1]:
        return list(_USUAL_SHARES)
    shares = np.linspace(1, lowest, len(_USUAL_SHARES) + 1)[1:]
    return sorted(set((np.ceil(1000 * shares) / 1000).tolist()), reverse=True)
