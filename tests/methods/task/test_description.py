import keras
import numpy as np
import pytest
import scipy.special
from keras import layers, losses

import unitprune
from tests import tasks, zoo
from unitprune import pruner
from unitprune.graph.groups import discovery
from unitprune.methods.task.description import describe
from unitprune.methods.task.outputs import Output

pytestmark = pytest.mark.usefixtures("brief_timings")

RNG = np.random.default_rng(0)
X = RNG.standard_normal((40, 6), np.float32)
NUMBERS, TAGS = RNG.integers(4, size=40), RNG.integers(2, size=(40, 4))
REALS = RNG.random((40, 4))


def ending(*last, width=4):
    return zoo.chain((6,), layers.Dense(8, "tanh"), layers.Dense(width), *last)


def sigmoid():
    return ending(layers.Activation("sigmoid"))


def quantile_loss(y, values):
    return keras.ops.mean(keras.ops.abs(values - y[:, None]), axis=-1)


@pytest.mark.parametrize(
    ("make", "compiled", "labels", "kind"),
    [
        (ending, {}, None, "unknown"),
        (ending, {}, NUMBERS, "logits"),
        (ending, {}, np.eye(4)[NUMBERS], "logits"),
        (ending, {}, TAGS, "binary_logits"),
        (ending, {}, REALS, "regression"),
        (ending, {}, NUMBERS.astype(str), "unknown"),
        (ending, {"loss": "mae"}, np.eye(4)[NUMBERS], "regression"),
        (ending, {"loss": losses.Huber(name="categorical")}, None, "regression"),
        (ending, {"loss": losses.BinaryCrossentropy(True)}, None, "binary_logits"),
        (ending, {"loss": "squared_hinge"}, None, "binary_logits"),
        (ending, {"loss": "ctc"}, None, "logits"),
        (ending, {"loss": quantile_loss}, NUMBERS, "unknown"),
        (ending, {"loss": quantile_loss, "metrics": ["mae"]}, NUMBERS, "regression"),
        (lambda: ending(width=1), {}, None, "unknown"),
        (lambda: ending(width=1), {}, TAGS[:, 0], "binary_logits"),
        (lambda: ending(width=1), {}, NUMBERS, "regression"),
        (sigmoid, {}, None, "sigmoid"),
        (sigmoid, {}, REALS, "regression"),
        (sigmoid, {"loss": "mse"}, None, "regression"),
        (sigmoid, {"loss": "mse", "metrics": ["binary_accuracy"]}, TAGS, "sigmoid"),
        (lambda: ending(layers.Softmax()), {}, None, "softmax"),
        (lambda: ending(layers.Lambda(keras.ops.softmax)), {}, None, "softmax"),
        (lambda: ending(layers.Activation("log_softmax")), {}, None, "logits"),
        (lambda: ending(layers.UnitNormalization()), {}, NUMBERS, "regression"),
        (lambda: tasks.with_last(ending(), lambda x: x > 0), {}, None, "discrete"),
    ],
)
def test_the_kind_follows_from_the_evidence(make, compiled, labels, kind):
    model = make()
    if compiled:
        model.compile(**compiled)

    task = describe(*discovery.open_model(model, X if labels is None else (X, labels)))

    assert task.outputs[0].kind == kind


def test_the_users_word_comes_first():
    model = ending()
    model.compile(loss="mse")

    (output,) = describe(*discovery.open_model(model, (X, REALS)), "logits").outputs

    assert output.kind == "logits"


def test_a_linear_fit_to_zeros_and_ones_is_not_taken_for_a_logit():
    model = zoo.chain((1,), zoo.dense([[1.0]], [0.0]))
    y = TAGS[:, :1].astype("float32")

    task = describe(*discovery.open_model(model, (y + 0.1 * X[:, :1], y)))

    assert task.outputs[0].kind == "regression"


def test_each_distance_equals_its_formula():
    a, b, spread = X[:, :4], X[:, 2:], np.array([1, 2, 3, 4], "float32")
    p, q = (scipy.special.softmax(x, axis=1) for x in (a, b))
    r, s = map(scipy.special.expit, (a, b))
    kl = scipy.special.rel_entr(p, q).sum(axis=1)
    binary = scipy.special.rel_entr([r, 1 - r], [s, 1 - s]).sum(axis=0).mean(axis=1)
    error = np.square((a - b) / spread).mean(axis=1) / 2

    for kind, values, expected in [
        ("logits", (a, b), kl),
        ("softmax", (p, q), kl),
        ("binary_logits", (a, b), binary),
        ("sigmoid", (r, s), binary),
        ("regression", (a, b), error),
        ("unknown", (a, b), error + kl),
    ]:
        found = Output("out", kind, spread).distance(*values)
        np.testing.assert_allclose(found, expected, rtol=1e-4, err_msg=kind)


def test_random_directions_of_logits_follow_the_fisher_matrix():
    logits, rng = np.tile([[30.0, 0, 2, -30]], (500, 1)), np.random.default_rng(0)

    found = Output("out", "logits").random_direction(logits.astype("f"), rng)

    np.testing.assert_allclose(found.sum(axis=1), 0, atol=1e-6)
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, rtol=1e-5)
    top, third, second, last = np.square(found).mean(axis=0)
    assert min(top, second) > third > 1000 * last


def scores(model, data):
    found, means, _ = pruner.get_pruning_measurements(model, data, "hidden")
    return np.stack(
        [found["abs_mrs"]["hidden"], found["rs"]["hidden"], means["hidden"]]
    )


@pytest.mark.parametrize("filler", [3, -100, np.nan])
def test_labels_at_padded_steps_affect_nothing(filler):
    model, _, (x, y) = tasks.simple("multiclass", False, "padded", 50)

    other = np.where(x == 0, filler, y)

    np.testing.assert_allclose(scores(model, (x, other)), scores(model, (x, y)))


def test_a_weight_counts_as_that_many_copies():
    model, _, (x, y) = tasks.simple("multiclass", size=30)
    counts = np.tile([0, 1, 2], 10)
    copies = np.repeat(np.arange(30), counts)

    weighted = scores(model, (x, y, counts))

    np.testing.assert_allclose(
        weighted, scores(model, (x[copies], y[copies])), atol=1e-6
    )


def test_a_loss_of_the_whole_batch_gives_scores():
    def batch_error(y, values):
        return keras.ops.mean(keras.ops.square(y - values))

    model, _, data = tasks.simple("regression", size=30)
    expected = scores(model, data)
    model.compile(loss=batch_error)

    np.testing.assert_allclose(scores(model, data), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y: (y.astype(str),), "are text, such as '[0-3]'.*StringLookup"),
        (lambda y: (np.where(y == 2, np.nan, y),), "from 0 to 3, but they include nan"),
        (lambda y: (y * 255,), "class numbers from 0 to 3, but they include"),
        (lambda y: (y[:, :2],), r"need the shape \(None, 3, 3, 4\), or \(None, 3, 3\)"),
        (lambda y: (y, -np.ones(len(y))), "Sample weights.*at least 0"),
        (lambda y: (y, np.zeros(len(y))), "Every sample weight"),
        (lambda y: ({"a": y, "b": y},), "1 output.*named out.*labels are for a, b"),
    ],
)
def test_bad_labels_are_named_before_any_work(change, message, monkeypatch):
    monkeypatch.delattr("unitprune.methods.planner.Planner.choose")
    model, head, (x, y) = tasks.simple("multiclass", layout="pixels", size=30)
    tasks.compile_for(model, [head])

    with pytest.raises(ValueError, match=message):
        unitprune.prune(model, x, keep_macs=0.5, validation_data=(x, *change(y)))


def test_pruning_needs_no_labels_so_text_ones_do_no_harm():
    model, _, (x, y) = tasks.simple("multiclass", False, size=100)

    with_text, without = (
        unitprune.prune(model, data, keep_macs=0.5, scorer="abs_mrs").plan
        for data in ((x, y.astype(str)), x)
    )

    assert with_text == without


def test_a_segmentations_void_class_is_left_out():
    model, _, (x, y) = tasks.simple("multiclass", layout="pixels", size=60)
    model.compile(loss=losses.SparseCategoricalCrossentropy(True, ignore_class=255))
    is_void = RNG.random(y.shape) < 0.3
    masks = np.where(is_void, 255, y).astype("uint8")[..., None]

    report = unitprune.prune(
        model, (x, masks), keep_macs=0.5, scorer="abs_mrs", validation_data=(x, masks)
    ).report

    is_right = zoo.predict(model, x).argmax(axis=-1) == y
    assert report.before.metric == pytest.approx(is_right[~is_void].mean())
