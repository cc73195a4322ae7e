"""`prune()` with width, rank and depth."""

import json

import keras
import numpy as np
import pytest
from keras import layers

import unitprune
from tests import tasks, zoo
from unitprune import Plan, exporting
from unitprune.methods.allocation.problem import ALLOCATIONS

pytestmark = pytest.mark.usefixtures("brief_timings")

RNG = np.random.default_rng(0)
X = RNG.standard_normal((600, 48), np.float32)


def low_rank(inputs, outputs, rank):
    return RNG.normal(size=(inputs, rank)) @ RNG.normal(size=(rank, outputs)) / inputs


def wasteful():
    """Each edit has one place where it is free: `copies`, `thin` and `idle`."""
    inputs = keras.Input((48,))
    twice = np.tile(RNG.normal(size=(48, 32)) / 7, 2)
    x = zoo.dense(twice, name="copies", activation="tanh")(inputs)
    x = zoo.dense(RNG.normal(size=(64, 64)) / 8, name="full", activation="tanh")(x)
    x = x + zoo.dense(RNG.normal(size=(64, 64)) * 1e-4, name="idle", activation="tanh")(
        x
    )
    return keras.Model(inputs, zoo.dense(low_rank(64, 80, 4), name="thin")(x))


MODEL = wasteful()


def error(result):
    expected = zoo.predict(result.original, X)
    return tasks.squared_error(result.model, X, expected) / expected.var()


def test_the_default_takes_each_edit_where_it_is_free_and_beats_each_alone():
    # 48·32 + 32·64 + 4·(64 + 80) = 4,160 of 16,384 MACs lose nothing.
    result = unitprune.prune(MODEL, X, keep_macs=0.26)

    assert result.plan.dropped == ("idle",) and "thin" in result.plan.ranks
    assert result.report.after.macs <= 0.26 * 16384 and error(result) < 1e-3
    for edits in ("width", "rank", ("width", "depth")):
        assert error(unitprune.prune(MODEL, X, keep_macs=0.26, edits=edits)) > 0.01
    assert "Rank of split layers" in str(result) and "Dropped blocks" in str(result)


@pytest.mark.parametrize(
    "options",
    [
        {"keep_macs": 0.5, "edits": "width"},
        {"keep_units": 0.5},
        {"keep_macs": 0.5, "scorer": "reconstruction"},
        {"keep_macs": 0.5, "allocation": "uniform"},
        {"keep_macs": 0.8, "exclude": ["idle", "thin", "full"], "round_to": 32},
    ],
)
def test_these_split_and_drop_nothing(options):
    model = unitprune.prune(MODEL, X, **options).model

    assert [x.name for x in model.layers[1:]] == [x.name for x in MODEL.layers[1:]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_macs": 0.5, "edits": "rnak"}, "Did you mean 'rank'"),
        ({"keep_macs": 0.5, "edits": []}, "Unknown edit"),
        ({"keep_macs": 0.5, "edits": "depth"}, "the least is 0.75,"),
        ({"keep_units": 0.5, "edits": "rank"}, "`keep_units` is about units"),
    ],
)
def test_bad_edits(options, message):
    with pytest.raises(ValueError, match=message):
        unitprune.prune(MODEL, X, **options)


@pytest.mark.parametrize("repair", ["mean", "none"])
def test_a_split_needs_no_refit_and_the_mean_repair_keeps_the_mean(repair):
    model = zoo.chain((48,), zoo.dense(RNG.normal(size=(48, 40)), np.zeros(40)))

    small = unitprune.prune(model, X + 2, keep_params=0.5, repair=repair).model

    gap = (zoo.predict(small, X + 2) - zoo.predict(model, X + 2)).mean(axis=0)
    assert (np.abs(gap).max() < 0.5) == (repair == "mean")


def test_a_result_can_be_pruned_again_and_the_plans_compose(tmp_path):
    first = unitprune.prune(MODEL, X, keep_macs=0.5)
    second = unitprune.prune(first.model, X, keep_params=0.5)

    first.plan.then(second.plan).save(tmp_path / "plan.json")

    fresh = unitprune.apply_plan(wasteful(), tmp_path / "plan.json")
    fresh.set_weights(second.model.get_weights())
    np.testing.assert_allclose(zoo.predict(fresh, X), zoo.predict(second.model, X))
    assert json.loads((tmp_path / "plan.json").read_text())["version"] == 2
    assert Plan.load(tmp_path / "plan.json") == first.plan.then(second.plan)
    assert exporting.export(second.model, tmp_path / "small.tflite").difference < 1e-5
    with pytest.raises(ValueError, match="order in which they were made"):
        second.plan.then(first.plan)


def test_the_layer_before_a_dropped_block_takes_over_what_it_added():
    inputs = keras.Input((48,))
    x = layers.Dense(16, name="before")(inputs)
    model = keras.Model(inputs, layers.Dense(16, "tanh")(x + layers.Dense(16)(x)))

    result = unitprune.prune(model, X, keep_macs=0.85, edits="depth")

    old, new = (
        zoo.predict(keras.Model(m.input, tensor), X)
        for m, tensor in (
            (model, model.layers[-1].input),
            (result.model, result.model.layers[1].output),
        )
    )
    assert np.square(new - old).mean() < 1e-3 * old.var()


def channel_attention():
    """CBAM's mean over channels makes the only large group inexact."""
    inputs = keras.Input((4, 4, 3))
    x = zoo.conv(24, "a", activation="relu")(inputs)
    x = x * zoo.conv(1, activation="sigmoid")(keras.ops.mean(x, -1, keepdims=True))
    return zoo.head(inputs, zoo.conv(2)(x))


def test_inexact_groups_are_used_only_where_the_budget_needs_them():
    model = channel_attention()
    x, options = zoo.batch(model, 300)[0], {"edits": "width", "check_scaling": False}

    mild, deep = (unitprune.prune(model, x, keep_macs=s, **options) for s in (0.9, 0.5))

    assert "a" not in mild.plan.keep and len(deep.plan.keep["a"]) < 24
    with pytest.raises(ValueError, match="cannot be reached"):
        unitprune.prune(model, x, keep_macs=0.5, allow_inexact=False, **options)


def test_tradeoff_gives_a_row_and_a_model_for_each_budget(tmp_path):
    model, head, data = tasks.simple("multiclass", layout="padded", size=300)

    found = unitprune.tradeoff(model, data[0], validation_data=data)

    shares = [row["keep_macs"] for row in found.rows]
    assert shares == pytest.approx([0.8, 0.65, 0.5, 0.35, 0.2], abs=0.03)
    assert found.rows[0]["agreement"] > found.rows[-1]["agreement"]
    (expected,) = tasks.evaluate(found.results[-1].model, [head], data)
    assert found.rows[-1]["metric"] == pytest.approx(expected)
    assert len(str(found).split("\n\n")[0].splitlines()) == 2 + 6
    found.save(tmp_path / "tradeoff.html")
    assert "<th>accuracy</th>" in (tmp_path / "tradeoff.html").read_text()


def test_tradeoff_stays_within_reach():
    found = unitprune.tradeoff(MODEL, X, exclude=["full", "idle"])

    shares = [row["keep_macs"] for row in found.rows]
    assert len(shares) == 5 and 0.3 < min(shares) < 0.4 < max(shares) < 1


def test_a_layer_that_is_cut_below_its_rank_stays_whole(monkeypatch):
    def narrow_and_split(problem):
        chosen = {("full", "width"): 0, ("thin", "rank"): -2}
        return [
            chosen.get((x.name, x.edit), -1) % len(x.sizes) for x in problem.decisions
        ]

    monkeypatch.setitem(ALLOCATIONS, "narrow_and_split", narrow_and_split)
    result = unitprune.prune(
        MODEL, X, keep_macs=0.9, allocation="narrow_and_split", round_to=4
    )

    assert result.model.get_layer("thin").kernel.shape == (4, 80)
    assert not result.plan.ranks
