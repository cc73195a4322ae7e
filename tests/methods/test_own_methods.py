"""The contract of every repair, and a user's own methods wherever they can go."""

import csv

import keras
import numpy as np
import pytest

import unitprune
from examples import my_methods
from tests import tasks, zoo
from unitprune import recipes
from unitprune.experiments import compare, eval_layer
from unitprune.methods.repair.registry import REPAIRS

pytestmark = pytest.mark.usefixtures("brief_timings")

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((300, 5), np.float32), RNG.integers(3, size=300)


def with_copies():
    """Units 3 to 5 of `a` are small copies of units 0 to 2."""
    keras.utils.set_random_seed(0)
    kernel = np.random.default_rng(1).normal(size=(5, 3))
    first = zoo.dense(
        np.hstack([kernel, kernel / 4]), [1] * 3 + [0.25] * 3, "a", activation="relu"
    )
    return zoo.chain((5,), first, keras.layers.Dense(3))


def error(model):
    expected = zoo.predict(with_copies(), X)
    return tasks.squared_error(model, X, expected) / expected.var()


def masked(repair):
    pruner = unitprune.UnitPruner(with_copies(), (X, Y), "norm", repair=repair)
    pruner.prune_layer("a", pruning_count=3)
    return pruner


@pytest.mark.parametrize("name", ["none", "mean", "refit", "most_alike"])
def test_contract_of_every_repair(name):
    model, pruner = with_copies(), masked(name)

    result = unitprune.prune(model, X, keep_units=0.5, scorer="norm", repair=name)

    assert error(model) == 0 and result.plan.keep == pruner.plan.keep == {
        "a": (0, 1, 2)
    }
    assert error(pruner.shrink()) == pytest.approx(error(pruner.model), abs=1e-6)
    assert error(result.model) == pytest.approx(error(pruner.model), rel=0.1, abs=1e-4)
    most = {"none": 1, "mean": 0.9 * error(masked("none").model)}.get(name, 1e-4)
    assert error(result.model) < most


def test_the_contract_covers_every_built_in_repair():
    assert {"none", "mean", "refit", "most_alike"} >= set(REPAIRS) - {"too_short"}


def test_a_recipe_takes_the_repair():
    model = with_copies()
    modifier = recipes.GMPruningModifier(
        params=["a.weight"],
        init_sparsity=0.5,
        final_sparsity=0.5,
        start_epoch=0,
        end_epoch=1,
        update_frequency=1,
        mask_type="filter",
        repair="most_alike",
    )
    model.compile(keras.optimizers.SGD(0.0), "mse")

    callback = recipes.ScheduledModifierManager([modifier]).callback(data=X)
    model.fit(X, X[:, :3], callbacks=[callback], verbose=0)

    assert (
        unitprune.remove_masked(model).get_layer("a").units == 3 and error(model) < 1e-4
    )


def test_prune_takes_the_allocation():
    model, _, (x, _) = tasks.simple("regression")

    report = unitprune.prune(
        model, x, keep_macs=0.5, allocation=my_methods.least_harm_first
    ).report

    assert report.after.macs == 160 and "least_harm_first" in report.method


def rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_the_experiments_take_both(digits_run, tmp_path):
    shared = {
        "model_dir": digits_run,
        "data_options": {"val_size": 100, "eval_size": 100},
    }

    compared = compare.compare_methods(
        scorers=[("norm", "least_harm_first")],
        repairs=["none", "most_alike"],
        budgets=[0.4],
        seeds=[8],
        outdir=tmp_path / "compare",
        **shared,
    )
    swept = eval_layer.prune_layer_and_eval(
        pruning_methods=[("norm", "none"), ("norm", my_methods.most_alike)],
        l_name="conv_2",
        n_exps=2,
        max_pruning_fraction=0.7,
        val_size=100,
        outdir=tmp_path / "sweep",
        **shared,
    )

    for path in (compared, swept):
        losses = {row["repair"]: float(row["test_loss"]) for row in rows(path)}
        assert losses["most_alike"] < losses["none"]


def test_wrong_returns_are_named():
    @unitprune.register_repair
    def too_short(consumer):
        return consumer.weights[1:], 0

    with pytest.raises(
        ValueError, match=r"'too_short' must return.*\(6, 3\) and \(3,\)"
    ):
        masked("too_short")
    with pytest.raises(ValueError, match=r"Register the allocation .* first"):
        unitprune.prune(with_copies(), X, keep_macs=0.5, allocation=lambda problem: [0])
