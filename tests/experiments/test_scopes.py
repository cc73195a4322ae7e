"""One scorer under two gin scopes is two scorers."""

import functools

import gin
import numpy as np
import pytest

from unitprune.experiments import compare, eval_layer
from unitprune.methods.scoring import registry
from unitprune.reports import records, sweep_table
from unitprune.reports.compare_table import Row

DATA = {"val_size": 50, "eval_size": 100}
SCOPES = "lo/by_index.sign = 1\nhi/by_index.sign = -1\n"


@gin.register
def by_index(stats, sign=0):
    return sign * np.arange(stats.width)


def first_units(stats):
    return np.arange(stats.width)


def last_units(stats):
    return -np.arange(stats.width)


def test_a_sweep_has_a_curve_for_each_scope(digits_run, tmp_path):
    def sweep(config):
        gin.parse_config(config)
        scoped = [gin.get_configurable(f"{x}/by_index") for x in ("lo", "hi", "lo")]
        methods = [(x, False) for x in (*scoped, first_units, last_units)]
        return eval_layer.prune_layer_and_eval(
            None,
            methods,
            digits_run,
            "conv_1",
            2,
            50,
            0.5,
            outdir=tmp_path,
            data_options=DATA,
        )

    (points,) = sweep_table.read([sweep(SCOPES)])

    losses = {point.method: point.test_loss for point in points if point.count}
    assert len(points) == 8 and losses["first_units"] != losses["last_units"]
    assert losses["lo/by_index"] == pytest.approx(losses["first_units"], rel=1e-5)
    assert losses["hi/by_index"] == pytest.approx(losses["last_units"], rel=1e-5)
    with pytest.raises(ValueError, match=r"the scorer's code changed.*hi%2Fby_index"):
        sweep("hi/by_index.sign = -2")


def test_a_comparison_keeps_the_bindings_of_both(digits_run, tmp_path):
    scorers = "[(@lo/by_index, 'uniform'), (@hi/by_index, 'uniform')]"
    for _ in range(2):  # The second start finds the rows, and calls no scorer.
        gin.parse_config(f"{SCOPES}compare_methods.scorers = {scorers}")
        path = compare.compare_methods(
            digits_run,
            repairs=["none"],
            budgets=[0.5],
            seeds=[1],
            outdir=tmp_path,
            data_options=DATA,
        )

        _, lo, hi = records.read(Row, path)
        assert (lo.method, hi.method) == ("lo/by_index", "hi/by_index")
        assert lo.test_loss != hi.test_loss
        gin.clear_config()
        gin.parse_config((tmp_path / "config.gin").read_text())
        signs = [gin.query_parameter(f"{x}/by_index.sign") for x in ("lo", "hi")]
        assert signs == [1, -1]
        gin.clear_config()


def test_a_decorated_scorer_is_not_taken_for_the_plain_one():
    negated = functools.wraps(first_units)(lambda stats: -first_units(stats))

    with pytest.raises(ValueError, match="two scorers named 'first_units'"):
        registry.distinct_scorers("scorers", [first_units, negated])
