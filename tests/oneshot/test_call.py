import functools
import itertools

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers

import unitprune
from tests import zoo
from unitprune import data
from unitprune.inputs import sampling
from unitprune.methods.planner import Planner
from unitprune.methods.repair import layerwise_refit
from unitprune.methods.statistics import covariance, design_matrix
from unitprune.models import model_load

pytestmark = pytest.mark.usefixtures("brief_timings")


@pytest.fixture
def no_long_work(monkeypatch):
    monkeypatch.delattr(Planner, "choose")


def features(size, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(size, 6)).astype("float32")


def signal(x):
    return np.sin(x[:, 0] * 2) + x[:, 1] * x[:, 2] + np.abs(x[:, 3]) - 0.8


@functools.cache
def trained(kind):
    keras.utils.set_random_seed(0)
    x = features(3000, seed=1)
    hidden = [layers.Dense(64, "relu", name=name) for name in "ab"]
    model = zoo.chain((6,), *hidden, layers.Dense(1, kind, name="out"))
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy" if kind else "mse")
    model.fit(
        x, signal(x) > 0 if kind else signal(x), epochs=12, batch_size=100, verbose=0
    )
    return model


@functools.cache
def digits():
    """A residual network with batch norm, its training images and its test data."""
    keras.utils.set_random_seed(0)
    *_, ((x, y),), ((test_x, test_y),), _ = map(
        list, data.get_datasets("digits", val_size=1400)
    )

    def unit(x, width, name):
        x = zoo.conv(width, name, use_bias=False)(x)
        return layers.BatchNormalization(momentum=0.5, name=f"{name}_bn")(x)

    inputs = keras.Input((8, 8, 1))
    stream = layers.ReLU()(unit(inputs, 16, "stem"))
    branch = unit(layers.ReLU()(unit(stream, 32, "inner")), 16, "outer")
    pooled = layers.MaxPooling2D()(layers.ReLU()(stream + branch))
    model = zoo.head(inputs, layers.ReLU()(unit(pooled, 32, "last")))
    model = keras.Model(inputs, layers.Dense(10, name="out")(model.layers[-2].output))
    model.compile(
        keras.optimizers.Adam(0.02), keras.losses.SparseCategoricalCrossentropy(True)
    )
    model.fit(x, y, epochs=6, batch_size=50, verbose=0)
    return (
        keras.Model(inputs, model.output),
        (x.numpy(), y.numpy()),
        (test_x.numpy(), test_y.numpy()),
    )


def error(model, result, x):
    return np.square(zoo.predict(result.model, x) - zoo.predict(model, x)).mean()


def accuracy(model, x, y):
    return np.mean(zoo.predict(model, x).argmax(-1) == y)


@pytest.mark.parametrize("kind", [None, "sigmoid"], ids=["regression", "sigmoid"])
def test_refit_beats_mean_and_the_default_scorer_beats_rand(kind, capsys):
    model, x, unseen = trained(kind), features(1000), features(1000, seed=2)
    weights = model.get_weights()

    best, mean, rand = (
        error(model, unitprune.prune(model, x, keep_macs=0.15, **options), unseen)
        for options in ({}, {"repair": "mean"}, {"scorer": "rand"})
    )

    assert best < 0.7 * mean and best < 0.7 * rand
    assert f"Output 'out' is taken as {kind or 'regression'}" in capsys.readouterr().out
    np.testing.assert_equal(model.get_weights(), weights)


def test_half_the_macs_of_a_residual_network_and_fine_tuning_starts_there():
    model, (x, _), test = digits()

    result = unitprune.prune(model, x, keep_macs=0.4, validation_data=test)

    report = result.report
    assert (
        report.before.metric == pytest.approx(accuracy(model, *test))
        and report.before.metric > 0.95
    )
    assert report.after.metric == pytest.approx(accuracy(result.model, *test))
    assert report.after.metric > report.before.metric - 0.02
    assert (
        report.after.file_bytes < report.before.file_bytes
        and report.agreements[0].value > 0.95
    )
    assert {w.name: w.after for w in report.widths if w.after < w.before} == {
        name: len(keep) for name, keep in result.plan.keep.items()
    }
    inference = zoo.predict(result.model, x)
    gap = result.model(x, training=True).numpy() - inference
    assert np.linalg.norm(gap) < 0.06 * np.linalg.norm(inference)


@pytest.mark.parametrize("measure", ["macs", "params", "units"])
def test_a_budget_is_met_and_never_exceeded(measure):
    def cost(model):
        analysis = unitprune.analyze(model)
        units = sum(group.width for group in analysis.groups if not group.locked)
        return getattr(analysis, measure, units)

    model, (x, _), _ = digits()
    shares = [1, 0.75, 0.5]

    results = unitprune.prune(
        model, x[:100], repair="none", **{f"keep_{measure}": shares}
    )

    for share, result in zip(shares, results, strict=True):
        assert 0.98 * share <= cost(result.model) / cost(model) <= share


def test_one_analysis_gives_what_separate_calls_give():
    model, x = trained(None), features(300)

    _, second = unitprune.prune(model, x, keep_macs=[0.5, 0.3])
    alone, other_seed = (
        unitprune.prune(model, x, keep_macs=0.3, seed=s) for s in (8, 9)
    )

    np.testing.assert_equal(second.model.get_weights(), alone.model.get_weights())
    assert not np.array_equal(
        alone.model.get_weights()[-1], other_seed.model.get_weights()[-1]
    )


def test_exclude_and_round_to():
    model = zoo.chain(
        (6,),
        *(
            layers.Dense(w, "relu", name=n)
            for n, w in zip("abcd", (200, 60, 50, 4), strict=True)
        ),
        layers.Dense(1),
    )

    default = unitprune.prune(model, features(200), keep_params=0.4, exclude="c").model
    rounded = unitprune.prune(model, features(200), keep_params=0.4, round_to=16).model

    assert default.get_layer("c").units == 50 and default.get_layer("a").units % 8 == 0
    assert default.get_layer("a").units < 200 and rounded.get_layer("d").units == 4
    assert all(
        x.units % 16 == 0 or x.units in (200, 60, 50) for x in rounded.layers[:3]
    )


def test_max_drop_finds_a_small_model_within_the_loss():
    model, unseen = trained(None), features(500, seed=2)
    validation = unseen, signal(unseen)

    tight, loose = (
        unitprune.prune(
            model, features(500), max_drop=drop, validation_data=validation
        ).report
        for drop in (0.01, 0.2)
    )

    assert tight.metric_name == "mean_squared_error"
    assert (
        tight.after.metric
        <= tight.before.metric + 0.01
        < loose.after.metric
        <= loose.before.metric + 0.2
    )
    assert loose.after.macs < tight.after.macs < 0.8 * tight.before.macs


def test_a_metric_where_higher_is_better():
    model, unseen = trained("sigmoid"), features(500, seed=2)
    validation = unseen, signal(unseen) > 0

    report = unitprune.prune(
        model, features(500), max_drop=0.02, validation_data=validation, metric="auc"
    ).report

    assert (
        report.before.metric - 0.02 <= report.after.metric
        and report.after.macs < 0.3 * report.before.macs
    )


def test_every_form_of_data_does_as_well_as_a_shuffled_array():
    model, x, unseen = trained(None), features(4000), features(1000, seed=2)
    ordered = x[np.argsort(signal(x))]
    jitter = tf.data.Dataset.from_tensor_slices(x).shuffle(4000).batch(64)
    forms = [
        x,
        ordered,
        pd.DataFrame(ordered),
        (batch for batch in np.split(ordered, 40)),
        tf.data.Dataset.from_tensor_slices((ordered, signal(ordered))).batch(50),
        jitter.map(
            lambda batch: batch + tf.random.normal(tf.shape(batch), stddev=0.05)
        ),
    ]

    usual, *others = (
        error(
            model,
            unitprune.prune(model, form, keep_macs=0.2, max_examples=1000),
            unseen,
        )
        for form in forms
    )

    assert max(others) < 1.5 * usual


def test_endless_data_is_read_up_to_a_limit(monkeypatch, caplog):
    monkeypatch.setattr(sampling, "_MOST_EXAMPLES_READ", 2000)
    counter = itertools.count()
    endless = (features(100, seed) for seed in counter)

    report = unitprune.prune(
        trained(None), endless, keep_macs=0.5, max_examples=100
    ).report

    assert (next(counter), report.fitted, report.held_out) == (20, 90, 10)
    assert "no known end" in caplog.text


def test_dead_constant_and_duplicated_units_go_for_free():
    rng = np.random.default_rng(0)
    kernel, bias = rng.normal(size=(6, 12)), np.zeros(12)
    kernel[:, 4:8], kernel[:, 8:], bias[8:] = kernel[:, :4], 0, [-1, -1, 2, 3]
    last = zoo.dense(rng.normal(size=(12, 2)))
    model = zoo.chain((6,), zoo.dense(kernel, bias, "a", activation="relu"), last)

    result = unitprune.prune(model, features(500), keep_units=4 / 12)

    assert sorted(unit % 4 for unit in result.plan.keep["a"]) == [0, 1, 2, 3]
    assert error(model, result, features(100, seed=2)) < 1e-4


@pytest.mark.parametrize("count", [10, 12, 40])
def test_very_few_examples_are_no_worse_than_mean(count):
    model, (x, _), (unseen, _) = digits()
    for net, few, rest in (
        (model, x[:count], unseen),
        (trained(None), features(count), features(500, 2)),
    ):
        refit, mean = (
            error(net, unitprune.prune(net, few, keep_macs=0.5, repair=repair), rest)
            for repair in ("refit", "mean")
        )
        assert refit <= 1.02 * mean


@pytest.mark.parametrize("name", zoo.MODELS)
def test_refit_beats_no_repair_under_every_rule(name):
    model = zoo.MODELS[name]()
    x, unseen = (zoo.batch(model, 600, seed)[0] for seed in (0, 1))
    options = {"keep_units": 0.6, "check_scaling": False}

    refit, none = (
        unitprune.prune(model, x, repair=r, **options) for r in ("refit", "none")
    )

    assert error(model, refit, unseen) < error(model, none, unseen)


@pytest.mark.parametrize("most", [100, 10], ids=["folded", "mean only"])
def test_a_very_wide_consumer_gets_a_cheaper_fit(monkeypatch, most):
    monkeypatch.setattr(layerwise_refit, "MOST_COLUMNS", 200)
    for module in (design_matrix, covariance):
        monkeypatch.setattr(module, "MOST_COLUMNS", most)
    model = zoo.chain(
        (6, 6, 2),
        zoo.conv(16, "a", 1, activation="sigmoid"),
        layers.Flatten(),
        layers.Dense(3),
    )
    x, unseen = (zoo.batch(model, 200, seed)[0] for seed in (0, 1))

    refit, mean = (
        unitprune.prune(model, x, keep_units=0.5, repair=r) for r in ("refit", "mean")
    )

    assert error(model, refit, unseen) < (0.05 if most == 100 else 1) * error(
        model, mean, unseen
    )


def test_a_small_cache_changes_little(monkeypatch):
    model, (x, _), (unseen, _) = digits()
    usual = error(model, unitprune.prune(model, x, keep_macs=0.5), unseen)
    monkeypatch.setattr(layerwise_refit, "_CACHE_BYTES", 1)

    assert error(model, unitprune.prune(model, x, keep_macs=0.5), unseen) < 1.5 * usual


def test_several_inputs_and_outputs_each_get_their_distance():
    inputs = {name: keras.Input((6,), name=name) for name in "pq"}
    hidden = layers.ReLU()(
        layers.Dense(24)(inputs["p"]) + layers.Dense(24)(inputs["q"])
    )
    heads = {"s": "softmax", "g": "sigmoid", "r": None}
    model = keras.Model(
        inputs,
        [layers.Dense(3 if a else 1, a, name=n)(hidden) for n, a in heads.items()],
    )

    result = unitprune.prune(
        model, {"p": features(800), "q": features(800, 1)}, keep_macs=0.75
    )

    kinds = [(each.output, each.kind) for each in result.report.agreements]
    assert kinds == [("s", "softmax"), ("g", "sigmoid"), ("r", "unknown")]
    assert min(each.value for each in result.report.agreements) > 0.8


@pytest.mark.parametrize(
    "scale", [lambda x: (x + 1) * 127.5, lambda x: (x + 1) / 2, lambda x: x / 255]
)
def test_wrongly_scaled_data_is_refused_unless_overridden(scale):
    model, (x, _), _ = digits()

    with pytest.raises(
        ValueError, match=r"scaled wrongly: the activations at 'stem_bn'"
    ):
        unitprune.prune(model, scale(x[:100]), keep_macs=0.5)

    report = unitprune.prune(
        model, scale(x[:100]), keep_macs=0.5, check_scaling=False
    ).report
    assert report.after.macs <= 0.5 * report.before.macs


def test_raw_pixels_are_refused_without_batch_norm_too(digits_run, no_long_work):
    model, (x, _) = model_load.get_model(load_path=digits_run), digits()[1]

    with pytest.raises(ValueError, match="scaled wrongly"):
        unitprune.prune(model, (x + 1) * 127.5, keep_macs=0.5)


def test_constant_predictions_are_refused(no_long_work):
    model = zoo.mlp()

    with pytest.raises(ValueError, match="predicts the same for every example"):
        unitprune.prune(model, zoo.batch(model, 50)[0] / 255, keep_macs=0.5)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (features(0), {}, "empty"),
        (features(50) * np.inf, {}, "not finite"),
        (features(50)[:, :5], {}, r"shape \(None, 6\)"),
        (features(50), {"keep_macs": 0.001, "edits": "width"}, "the least is 0.0097,"),
        (features(50), {"exclude": ["a", "b"]}, "the least is 1,"),
        (features(50), {"exclude": ["outt"]}, "Did you mean 'out'"),
        (features(50), {"keep_macs": 50}, "share that remains"),
        (features(50), {"keep_params": 0.5}, "exactly one budget"),
        (features(50), {"keep_macs": None}, "exactly one budget"),
        (features(50), {"keep_macs": None, "max_drop": 0.1}, "needs labelled"),
        (features(50), {"validation_data": features(5)}, "needs labels"),
        (features(50), {"repair": "fit"}, "Did you mean 'refit'"),
        (features(50), {"allocation": "even"}, "Unknown allocation"),
        (features(50), {"outputs": "logit"}, "Did you mean 'logits'"),
    ],
)
def test_bad_input_fails_before_the_long_work(x, options, message, no_long_work):
    with pytest.raises(ValueError, match=message):
        unitprune.prune(trained(None), x, **{"keep_macs": 0.5, **options})


@pytest.mark.parametrize(("share", "slight"), [(0.87, False), (0.98, True)])
def test_convolutions_are_spared_slight_cuts_unless_the_budget_needs_them(
    share, slight
):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((4, 4, 16))
    x = inputs
    for _ in range(6):
        x = x + zoo.conv(16)(zoo.conv(16, activation="relu")(x))
    model = keras.Model(inputs, x)

    report = unitprune.prune(
        model, zoo.batch(model, 60)[0], keep_macs=share, edits="width", repair="none"
    ).report

    assert 0.98 * share <= report.after.macs / report.before.macs <= share
    assert any(12 < width.after < 16 for width in report.widths) == slight
