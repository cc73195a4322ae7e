import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import zoo
from unitprune.graph.groups import discovery
from unitprune.methods.task.description import describe
from unitprune.training import precision
from unitprune.training.hooks import Hook
from unitprune.training.loop import Loop, supervised


def compiled():
    keras.utils.set_random_seed(1)
    hidden = keras.layers.Dense(4, "relu", kernel_regularizer="l2")
    model = zoo.chain(
        (3,), hidden, keras.layers.BatchNormalization(), keras.layers.Dense(2)
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.1, 0.9), loss, jit_compile=False)
    return model


def loop_for(model, hooks, mixed=False):
    data = zoo.batch(model)
    batches = tf.data.Dataset.from_tensor_slices(data).batch(5).repeat()
    return Loop(
        model, supervised(describe(*discovery.open_model(model, data))), hooks, mixed
    ), batches


class Steps(Hook):
    def __init__(self):
        super().__init__()
        self.seen = []

    def on_train_batch_begin(self, batch, logs=None):
        self.seen.append(self.step(batch))


def test_the_loop_and_its_hooks_match_fit():
    ours, theirs, hooks = compiled(), compiled(), [Steps(), Steps()]
    loop, batches = loop_for(ours, hooks[:1])

    loop.run(batches, 6, "test")
    theirs.fit(
        *zoo.batch(theirs),
        batch_size=5,
        epochs=2,
        shuffle=False,
        verbose=0,
        callbacks=hooks[1:],
    )

    for first, second in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(first, second, atol=1e-5)
    assert hooks[0].seen == hooks[1].seen == list(range(6))


def test_a_hook_can_swap_the_model_between_steps():
    class Swap(Hook):
        def on_train_batch_begin(self, batch, logs=None):
            if batch == 2:
                loop.use(second)

    first, second = compiled(), compiled()
    loop, batches = loop_for(first, [Swap()])

    loop.run(batches, 5, "test")

    assert [int(m.optimizer.iterations) for m in (first, second)] == [2, 3]


def trained_dense(mixed):
    keras.utils.set_random_seed(1)
    model = zoo.chain((32,), keras.layers.Dense(32, "relu"), keras.layers.Dense(2))
    model.compile(keras.optimizers.SGD(0.1), jit_compile=False)
    loop, batches = loop_for(model, [], mixed)
    loop.run(batches, 3, None)
    return np.concatenate([w.ravel() for w in model.get_weights()])


def test_a_limit_on_onednn_rules_out_bfloat16(monkeypatch):
    monkeypatch.setattr(precision, "_FLAGS", {"processor"})  # Every Linux has that.
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "avx2")

    assert not precision.has_bfloat16()


@pytest.mark.skipif(not precision.has_bfloat16(), reason="It needs bfloat16.")
def test_mixed_precision_rounds_the_products_and_is_then_off_again():
    before, mixed, after = map(trained_dense, (False, True, False))

    assert mixed.dtype == np.float32
    assert 1e-5 < np.abs(mixed - before).max() < 3e-2
    np.testing.assert_equal(after, before)


@pytest.mark.parametrize(
    ("has_it", "layer", "reason"),
    [
        (True, lambda: keras.layers.GroupNormalization(2), None),
        (False, keras.layers.ReLU, "no bfloat16 instructions"),
        (True, lambda: keras.layers.DepthwiseConv2D(1), "depthwise or grouped"),
        (True, lambda: zoo.conv(4, groups=2), "depthwise or grouped"),
        (True, keras.layers.BatchNormalization, "no multiple of 16"),
    ],
)
def test_mixed_precision_stays_off_where_it_is_slower(
    has_it, layer, reason, monkeypatch, caplog
):
    monkeypatch.setattr(precision, "has_bfloat16", lambda: has_it)

    assert precision.can_help(zoo.chain((2, 2, 4), layer())) == (reason is None)
    assert reason in caplog.text if reason else "float32" not in caplog.text


def test_the_model_has_its_own_loss_again_after_each_run():
    model = compiled()
    loop, batches = loop_for(model, [])

    for last_step in (1, 2):
        loop.run(batches, last_step, None)

        assert model.compute_loss.__self__ is model
