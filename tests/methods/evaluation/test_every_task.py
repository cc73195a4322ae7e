"""On any kind of task, the report gives Keras's own figures, and `max_drop` holds."""

import itertools

import keras
import numpy as np
import pytest

import unitprune
from tests import tasks

MAX_DROP = 0.04
TASKS = ("binary", "multiclass", "multilabel", "regression")
LAYOUTS = ("table", "pixels", "tokens", "padded")


def cases():
    """Every task in every layout, and the other choices spread evenly by a seed."""
    rng, pairs = np.random.default_rng(0), list(itertools.product(TASKS, LAYOUTS))
    choices = (
        (True, False),
        (True, False),
        ("one", "list", "dict"),
        ("metrics", "weighted_metrics", "loss", "loaded", "uncompiled"),
    )
    columns = [
        [each[i % len(each)] for i in rng.permutation(len(pairs))] for each in choices
    ]
    return [(*pair, *rest) for pair, *rest in zip(pairs, *columns, strict=True)]


@pytest.mark.usefixtures("brief_timings")
@pytest.mark.parametrize(
    ("task", "layout", "from_logits", "weighted", "outputs", "state"), cases()
)
def test_the_metric_is_that_of_evaluate_and_max_drop_holds(
    task, layout, from_logits, weighted, outputs, state, tmp_path
):
    heads = [tasks.Head(task, from_logits, "main")]
    if outputs != "one":
        other = TASKS[(TASKS.index(task) + 1) % len(TASKS)]
        heads.append(tasks.Head(other, not from_logits, "aux"))
    model = tasks.build(layout, heads, as_dict=outputs == "dict")
    validation = x, y = tasks.labelled(model, heads, 200, seed=1)
    if weighted:
        positions = keras.tree.flatten(model.output)[0].shape[1:-1]
        weights = np.random.default_rng(0).integers(0, 4, (len(x), *positions))
        validation = x, y, keras.tree.map_structure(lambda _: weights.astype("f"), y)
    metrics = "metrics" if state == "metrics" else "weighted_metrics"
    if state != "uncompiled":
        tasks.compile_for(model, heads, None if state == "loss" else metrics)
    if state == "loaded":
        model.save(tmp_path / "model.keras")
        model = keras.saving.load_model(tmp_path / "model.keras")

    result = unitprune.prune(
        model,
        tasks.inputs_for(model, 300, seed=2),
        max_drop=MAX_DROP,
        validation_data=validation,
    )

    before, after = (
        tasks.evaluate(each, heads, validation, metrics)
        for each in (model, result.model)
    )
    report = result.report
    assert report.after.macs < 0.9 * report.before.macs
    for head, old, new in zip(heads, before, after, strict=True):
        assert (
            new - old if head.task == "regression" else old - new
        ) <= MAX_DROP + 1e-6
    if (state, task) == ("loss", "regression"):  # Its loss stands in for a metric.
        only = heads[:1] if outputs == "one" else heads
        copy = tasks.compile_for(keras.Model(model.input, model.output), only, None)
        found = copy.evaluate(
            x, y, sample_weight=(*validation, None)[2], return_dict=True
        )
        assert report.before.metric == pytest.approx(
            found.get("main_loss", found["loss"]), rel=1e-4
        )
    else:
        reported = report.before.metric, report.after.metric
        assert reported == pytest.approx((before[0], after[0]), rel=1e-4)
