import itertools

import keras
import numpy as np
import pytest
import sklearn.metrics
import tensorflow as tf
from keras import layers, losses

import unitprune
from tests import tasks, zoo
from unitprune.graph.groups import discovery
from unitprune.inputs import examples
from unitprune.methods.evaluation import judge
from unitprune.methods.evaluation.agreement import Share, Tally
from unitprune.methods.task.outputs import Output

pytestmark = pytest.mark.usefixtures("brief_timings")


def changes(model, data, metric=None):
    """The metrics of a model beside itself."""
    structure, read = discovery.open_model(model, data)
    task = judge.checked_task(structure, read, read, None, False)
    return judge.Judge(task, read.first(1), read, metric).changes(structure.network)


def test_a_binary_logit_loses_at_most_its_points():
    model, head, (x, y) = tasks.simple("binary", size=1000)
    tasks.compile_for(model, [head], None)

    result = unitprune.prune(model, x, max_drop=0.01, validation_data=(x, y))

    before, after = (
        np.mean((zoo.predict(m, x) > 0) == y) for m in (model, result.model)
    )
    assert (result.report.before.metric, result.report.after.metric) == pytest.approx(
        (before, after)
    )
    assert before - after <= 0.01 + 1e-6
    assert "Stopped: At " in str(result) and "accuracy of 'out' goes" in str(result)


def test_a_rare_class_is_guarded_by_default():
    model, _, (x, _) = tasks.simple("binary", size=2000)
    last = model.get_layer("out")
    last.bias.assign(last.bias - np.quantile(zoo.predict(model, x), 0.98))
    y = zoo.predict(model, x)[:, 0] > 0

    default, named = (
        unitprune.prune(model, x, max_drop=0.02, validation_data=(x, y), metric=metric)
        for metric in (None, "accuracy")
    )

    assert np.mean(zoo.predict(default.model, x)[y] > 0) >= 0.96
    assert np.mean(zoo.predict(named.model, x)[y] > 0) < 0.9


def test_every_labelled_output_is_named_and_the_users_first_leads():
    heads = [tasks.Head("multiclass", name="digit"), tasks.Head("binary", name="big")]
    model = tasks.build("table", heads, as_dict=True)
    x, y = tasks.labelled(model, heads, 100, 0)

    both, one = changes(model, (x, y)), changes(model, (x, {"big": y["big"]}))

    assert [(each.output, each.name) for each in both] == [
        ("digit", "accuracy"),
        ("digit", "mean_recall"),
        ("big", "accuracy"),
        ("big", "mean_recall"),
    ]
    assert one == both[2:]
    guesses = np.argmax(model(x)["digit"], axis=1)
    assert both[1].before == pytest.approx(
        sklearn.metrics.balanced_accuracy_score(y["digit"], guesses)
    )


def test_tags_and_autoencoders_get_their_own_metrics():
    model, _, (x, y) = tasks.simple("multilabel", False)
    values = zoo.predict(model, x)

    tags, _ = changes(model, (x, y))
    model.compile(loss="mse")
    (error,) = changes(model, (x, values + 0.1))

    assert (tags.name, tags.before) == (
        "binary_accuracy",
        pytest.approx(np.mean((values > 0.5) == y)),
    )
    assert (error.name, error.before) == ("mean_squared_error", pytest.approx(0.01))


def test_weights_count_though_keras_leaves_them_out_of_metrics():
    model, head, (x, y) = tasks.simple("multiclass")
    tasks.compile_for(model, [head], "metrics")
    is_right = zoo.predict(model, x).argmax(axis=1) == y

    plain, weighted, _ = changes(model, (x, y, is_right * 2.0))

    assert plain.before == pytest.approx(is_right.mean()) and plain.before < 1
    assert (weighted.name, weighted.before) == ("weighted_figure", 1)


def test_a_ctc_loss_is_the_metric_of_its_model():
    model, _, (x, _) = tasks.simple("multiclass", layout="tokens", size=70)
    model.compile(loss="ctc")
    y = np.random.default_rng(0).integers(1, 4, (70, 2))

    report = unitprune.prune(model, x, keep_macs=0.5, validation_data=(x, y)).report

    assert report.metric_name == "ctc"
    assert report.before.metric == pytest.approx(model.evaluate(x, y), rel=1e-5)


def dice(y, values):
    y = keras.ops.cast(y, values.dtype)
    return 2 * keras.ops.sum(y * values) / keras.ops.sum(y + values)


@pytest.mark.parametrize(
    "make",
    [
        lambda: dice,
        lambda: "accuracy",
        lambda: "auc",
        lambda: keras.metrics.F1Score("macro", 0.5),
        keras.metrics.BinaryCrossentropy,
    ],
)
def test_any_compiled_metric_equals_evaluate_and_keeps_its_state(make):
    model, head, (x, y) = tasks.simple("multilabel", False, size=100)
    model.compile(loss=head.loss(), metrics=[make()])
    batches = tf.data.Dataset.from_tensor_slices((x, y.astype("f"))).batch(7)
    unbuilt = changes(model, batches)[0].before
    _, expected = model.evaluate(batches, verbose=0)

    changes(model, (x[:9], y[:9]))

    assert unbuilt == pytest.approx(expected, rel=1e-5)
    assert float([*model.get_metrics_result().values()][-1]) == pytest.approx(expected)


def own_error(y, values):
    return np.mean(-np.log(values[np.arange(len(y)), y]))


def own_f1(y, values):
    return sklearn.metrics.f1_score(y, values.argmax(axis=1), average="micro")


@pytest.mark.parametrize(
    ("metric", "higher_is_better"),
    [
        ("sparse_categorical_crossentropy", False),
        (losses.sparse_categorical_crossentropy, False),
        (losses.SparseCategoricalCrossentropy(), False),
        (own_error, False),
        (own_f1, True),
        (lambda y, values: 1.0, None),
    ],
)
def test_the_direction_is_right_with_labels_of_one_class(metric, higher_is_better):
    model, _, (x, y) = tasks.simple("multiclass", False, size=50)

    (change,) = changes(model, (x, np.zeros_like(y)), metric)

    assert change.higher_is_better is higher_is_better


def test_a_function_sees_all_the_data_at_once():
    def median_error(y, values):
        return np.median(np.abs(y - values))

    model, _, (x, y) = tasks.simple("regression", size=1200)

    (change,) = changes(model, (x, y), median_error)

    assert change.before == pytest.approx(median_error(y, zoo.predict(model, x)), 1e-4)


class Endless(keras.utils.PyDataset):
    num_batches = None

    def __init__(self, batch):
        super().__init__()
        self.batch = batch

    def __getitem__(self, index):
        return self.batch


@pytest.mark.parametrize(
    "endless",
    [
        lambda data: tf.data.Dataset.from_tensors(data).repeat(),
        lambda data: (
            tf.data.Dataset.from_tensors(data).repeat().filter(lambda *_: True)
        ),
        itertools.repeat,
        Endless,
    ],
)
def test_endless_validation_data_is_refused(endless, monkeypatch):
    monkeypatch.setattr(examples, "_MOST_EXAMPLES", 1000)
    model, _, data = tasks.simple("multiclass", size=50)

    with pytest.raises(ValueError, match=r"`validation_data` has no.*`.take\(\)`"):
        unitprune.prune(model, data, keep_macs=0.5, validation_data=endless(data))


@pytest.mark.parametrize("data", [np.arange(1), np.arange(5), np.arange(500) % 5])
def test_fewer_than_ten_distinct_examples_are_refused(data):
    model, _, (x, _) = tasks.simple("multiclass", size=5)

    with pytest.raises(ValueError, match=f"has {data.max() + 1} distinct.*at least 10"):
        unitprune.prune(model, x[data], keep_macs=0.5)


def test_copies_and_order_change_nothing():
    model, _, (x, _) = tasks.simple("multiclass", False, size=60)

    once, copied = (
        unitprune.prune(model, data, keep_macs=0.3)
        for data in (x, np.tile(x[::-1].astype("float64"), (20, 1)))
    )

    np.testing.assert_equal(copied.model.get_weights(), once.model.get_weights())
    assert copied.report.agreements[0].decisions.whole == 6
    assert "On 6 held-out examples" in str(copied) and "of 6 (" in str(copied)


def tally(kind, reference, values):
    found = Tally(Output("out", kind))
    for part in np.array_split(np.arange(len(values)), 3):
        found.add(reference[part], values[part], np.ones(len(part), bool))
    return found.result()


def test_agreement_shows_lost_tags():
    reference = np.full((50, 100), 0.01, "float32")
    reference[:, :4] = 0.9
    values = reference.copy()
    values[:40, 2], values[:10, 3], values[:5, 9] = 0.1, 0.1, 0.9

    found = tally("sigmoid", reference, values)

    assert (found.positives, found.worst_class) == (Share(150, 200), (2, Share(10, 50)))
    assert found.value == 150 / 205 and found.is_damaged
    assert "keeps 150 of 200 (75.0%) of the full model's positive tags; adds 5" in str(
        found
    )


def test_a_lost_rare_class_is_damage_and_a_near_tie_is_not():
    reference = np.tile(np.float32([3, 0]), (200, 1))
    values, tied = reference.copy(), reference.copy()
    reference[:6], tied[:50] = [0, 3], [0, 0.1]

    rare, ties = tally("logits", reference, values), tally("logits", tied, values)

    assert (rare.value, rare.worst_class, rare.is_damaged) == (
        0.97,
        (1, Share(0, 6)),
        True,
    )
    assert (ties.value, ties.is_damaged) == (0.75, False)


@pytest.mark.parametrize(
    "last",
    [
        layers.Rescaling(1, 170),
        layers.Rescaling([1, 10, 100, 1000]),
        layers.UnitNormalization(),
    ],
    ids=["forecast", "boxes", "embedding"],
)
def test_an_output_with_no_evidence_does_about_as_well_as_with_it(last):
    model, _, (x, _) = tasks.simple("regression", size=1000)
    model, unseen = tasks.with_last(model, last), tasks.inputs_for(model, 500, 1)
    expected = zoo.predict(model, unseen)

    default, told = (
        unitprune.prune(model, x, keep_macs=0.25, outputs=kind)
        for kind in (None, "regression")
    )
    tuned = unitprune.finetune(default, x, learning_rate=0.01)

    errors = [
        (np.square(zoo.predict(r.model, unseen) - expected) / expected.var(0)).mean()
        for r in (told, default, tuned)
    ]
    assert errors[1] < 1.3 * errors[0] and errors[2] <= errors[1]
    assert default.report.agreements[0].value == pytest.approx(1 - errors[1], abs=0.02)


def test_an_argmax_is_pruned_and_tuned_by_the_scores_behind_it():
    scores, _, (x, y) = tasks.simple("multiclass", size=1000)
    model = tasks.with_last(scores, lambda x: keras.ops.argmax(x, axis=-1))

    result = unitprune.prune(
        model, x, keep_macs=0.2, repair="none", validation_data=(x, y)
    )
    tuned = unitprune.finetune(
        result, (x, y), learning_rate=0.02, validation_data=(x, y)
    )

    assert (
        result.plan
        == unitprune.prune(scores, (x, y), keep_macs=0.2, repair="none").plan
    )
    assert tuned.report.after.metric == pytest.approx(np.mean(tuned.model(x) == y))
    assert tuned.report.after.metric > result.report.after.metric + 0.05
