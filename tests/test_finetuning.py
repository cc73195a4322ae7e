import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import unitprune
from tests import tasks, zoo
from unitprune.inputs import sampling
from unitprune.inputs.examples import Chunk
from unitprune.methods.task.description import Targets
from unitprune.training import feed

pytestmark = pytest.mark.usefixtures("brief_timings")


def case(last=None):
    frozen = keras.Sequential(
        [
            keras.layers.Dense(24, "tanh", name="a"),
            keras.layers.BatchNormalization(name="norm"),
        ],
        name="base",
    )
    model = zoo.chain((6,), frozen, keras.layers.Dense(3, last))
    frozen.trainable = False
    x = zoo.batch(model, 512)[0]
    return (
        model,
        x,
        unitprune.prune(model, x, keep_macs=0.4, repair="none", check_scaling=False),
    )


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("last", [None, "softmax", "sigmoid"])
def test_the_result_moves_towards_the_full_model(last, labelled):
    model, x, result = case(last)
    y, before = zoo.predict(model, x).argmax(axis=1), result.model.get_weights()

    tuned = unitprune.finetune(
        result,
        (x, y) if labelled else x,
        epochs=20,
        learning_rate=0.02,
        validation_data=(x, y),
    )

    gaps = (zoo.predict(r.model, x) - zoo.predict(model, x) for r in (result, tuned))
    old, new = (gap.var(axis=1).mean() for gap in gaps)  # Logits may shift together.
    assert new < 0.5 * old
    assert tuned.report.after.metric == pytest.approx(
        np.mean(zoo.predict(tuned.model, x).argmax(1) == y)
    )
    assert (tuned.plan, tuned.model.compiled) == (result.plan, False)
    np.testing.assert_equal(result.model.get_weights(), before)
    moved = [
        (a != b).any() for a, b in zip(tuned.model.get_weights(), before, strict=True)
    ]
    assert moved == [True, True, False, False, False, False, True, True]
    assert [w.trainable for w in tuned.model.weights] == [
        w.trainable for w in model.weights
    ]


def test_endless_data_needs_a_length():
    _, x, result = case()
    endless = itertools.cycle(np.split(x, 8))

    with pytest.raises(ValueError, match="pass `steps_per_epoch`"):
        unitprune.finetune(result, endless)
    assert "6 steps" in str(
        unitprune.finetune(result, endless, steps_per_epoch=2).report
    )


def regression(size, batch_norm=False):
    """A pruned regression whose values lie near 170, with its data."""
    norm = [keras.layers.BatchNormalization(momentum=0.5)] * batch_norm
    model = zoo.chain(
        (6,),
        keras.layers.Dense(32),
        *norm,
        keras.layers.ReLU(),
        keras.layers.Dense(1),
        keras.layers.Rescaling(20, 170),
    )
    x, unseen = (zoo.batch(model, n, seed)[0] for seed, n in enumerate((size, 1000)))
    for _ in range(10):
        model(x, training=True)
    model.compile(loss="mse")
    result = unitprune.prune(model, x, keep_macs=0.6, check_scaling=False)
    return result, (x, zoo.predict(model, x)), (unseen, zoo.predict(model, unseen))


def test_training_that_harms_is_undone_and_the_report_says_so():
    result, data, _ = regression(100)

    tuned = unitprune.finetune(result, data, learning_rate=0.3)

    np.testing.assert_equal(tuned.model.get_weights(), result.model.get_weights())
    assert "Stopped: Fine-tuning did not improve the loss on 10 held-out" in str(tuned)
    assert tuned.report.agreements[0].value == pytest.approx(
        result.report.agreements[0].value, abs=0.01
    )


def test_few_examples_never_make_it_worse():
    result, data, unseen = regression(100)

    tuned = unitprune.finetune(result, data)

    errors = [tasks.squared_error(each.model, *unseen) for each in (tuned, result)]
    assert errors[0] <= errors[1]


@pytest.mark.parametrize("block_bytes", [2**20, 1], ids=["shuffled", "too large"])
def test_a_sorted_dataset_does_not_spoil_batch_norm(block_bytes, monkeypatch):
    monkeypatch.setattr(feed, "_BLOCK_BYTES", block_bytes)
    result, (x, y), unseen = regression(2000, batch_norm=True)
    order = np.argsort(y[:, 0])
    data = tf.data.Dataset.from_tensor_slices((x[order], y[order])).batch(50)

    tuned = unitprune.finetune(result, data)

    errors = [tasks.squared_error(each.model, *unseen) for each in (tuned, result)]
    assert errors[0] <= errors[1]


def test_batches_are_mixed_and_hold_no_held_out_example():
    model = zoo.chain((1,), keras.layers.Dense(1))
    x = np.arange(200, dtype="float32")[:, None]
    held_out = sampling.Seen.of(Chunk([x[::10]], None), 0)
    data = tf.data.Dataset.from_tensor_slices(x).batch(8)

    batches = feed.Batches(model, data, lambda _: Targets({}, {}), 30, None, held_out)

    epoch = [batch[:, 0] for batch, _ in batches.dataset(0).take(batches.steps)]
    assert sorted(np.concatenate(epoch)) == [i for i in range(200) if i % 10]
    assert min(map(np.ptp, epoch)) > 100


def test_labels_of_weight_zero_affect_nothing():
    model, _, (x, y) = tasks.simple("multiclass")
    result = unitprune.prune(model, (x, y), keep_macs=0.2, repair="none")
    weights = np.arange(len(x)) % 2

    right, wrong = (
        unitprune.finetune(result, (x, labels, weights), learning_rate=0.01).model
        for labels in (y, np.where(weights, y, 0))
    )

    np.testing.assert_equal(wrong.get_weights(), right.get_weights())
    assert not np.array_equal(right.get_weights()[0], result.model.get_weights()[0])


@pytest.mark.parametrize("layout", ["pixels", "padded"])
def test_several_outputs_at_every_position_improve(layout):
    heads = [
        tasks.Head("multiclass", name="tag"),
        tasks.Head("regression", name="size"),
    ]
    model = tasks.compile_for(tasks.build(layout, heads, as_dict=True), heads)
    data, validation = (tasks.labelled(model, heads, 400, seed) for seed in (0, 1))
    result = unitprune.prune(model, data, keep_macs=0.3, repair="none")

    tuned = unitprune.finetune(
        result, data, learning_rate=0.02, validation_data=validation
    )

    old, new = (tasks.evaluate(r.model, heads, validation) for r in (result, tuned))
    assert new[0] > old[0] and new[1] < old[1]
    assert tuned.report.after.metric == pytest.approx(new[0])


def teacher_and_student(teacher_last, student_last):
    """The student is large enough to follow the teacher exactly."""
    kernel = np.random.default_rng(0).normal(size=(4, 3))
    teacher = zoo.chain((4,), zoo.dense(kernel, activation=teacher_last))
    student = zoo.chain((4,), keras.layers.Dense(3, student_last))
    x = zoo.batch(teacher, 400)[0]
    return teacher, student, x, x @ kernel


@pytest.mark.parametrize(
    ("teacher_last", "student_last"),
    [("softmax", None), (None, "softmax"), ("sigmoid", None), (None, "sigmoid")],
)
def test_any_student_follows_in_its_own_form(teacher_last, student_last, tmp_path):
    teacher, student, x, logits = teacher_and_student(teacher_last, student_last)
    teacher.trainable = teacher_last is None
    before = teacher.get_weights(), student.get_weights()

    result = unitprune.finetune(
        student, x, teacher=teacher, epochs=30, learning_rate=0.1
    )

    squash = keras.activations.get(teacher_last or student_last)
    found = zoo.predict(result.model, x)
    np.testing.assert_allclose(
        found if student_last else squash(found), squash(logits), atol=0.02
    )
    assert result.report.agreements[0].value > 0.97
    assert (result.report.before.macs, result.report.after.params) == (12, 15)
    assert result.original is teacher and teacher.trainable == (teacher_last is None)
    assert not (teacher.compiled or student.compiled or result.model.compiled)
    np.testing.assert_equal((teacher.get_weights(), student.get_weights()), before)
    result.report.save(tmp_path / "report.html")
    assert "150 steps of fine-tuning" in (tmp_path / "report.html").read_text()


def test_a_subclassed_student_is_judged_by_the_teachers_metric_and_can_go_on():
    class Student(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(3)

        def call(self, x):
            return self.dense(x)

    teacher, _, x, logits = teacher_and_student("softmax", None)
    student, y = Student(), logits.argmax(axis=1)
    student(x)
    options = {"validation_data": (x, y), "metric": "sparse_categorical_crossentropy"}

    first = unitprune.finetune(student, (x, y), teacher=teacher, learning_rate=0.03)
    second = unitprune.finetune(first, (x, y), learning_rate=0.03, **options)

    old, new = (
        np.mean(keras.losses.sparse_categorical_crossentropy(y, r.model(x), True))
        for r in (first, second)
    )
    assert new < old
    assert second.report.after.metric == pytest.approx(new, rel=1e-4)


def test_students_that_do_not_fit_are_refused():
    teacher, student, x, _ = teacher_and_student("softmax", "sigmoid")
    narrow = zoo.chain((4,), keras.layers.Dense(2))
    other_input = zoo.chain((5,), keras.layers.Dense(3))

    for model, given, message in [
        (student, None, "needs a `teacher=`"),
        (student, "big.keras", "`teacher` must be a Keras model, got str"),
        ([student], teacher, "`student` must be one result of `prune"),
        (student, teacher, "taken as softmax, but the student's ends in a sigmoid"),
        (narrow, teacher, r"\(None, 3\), but the student's are float \(None, 2\)"),
        (other_input, teacher, r"takes batches of shape \(None, 5\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            unitprune.finetune(model, x, teacher=given)


def test_a_student_with_its_inputs_in_another_order_is_refused():
    a, b = (keras.Input((2,), name=name) for name in "ab")
    output = keras.layers.Dense(1)(a - b)
    teacher, student = keras.Model([a, b], output), keras.Model([b, a], output)
    x = zoo.batch(teacher, 20)[0]

    with pytest.raises(ValueError, match="in another order"):
        unitprune.finetune(student, {"a": x, "b": -x}, teacher=teacher)
