import itertools

import keras
import numpy as np
import pytest

import unitprune
from tests import zoo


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
