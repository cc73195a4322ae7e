"""If Keras changes something that it keeps private, the test for that use fails."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import zoo
from unitprune.backend import keras_internals


def test_compile_arguments_are_the_users_own_objects():
    model, metric = zoo.mlp(), lambda y, values: values
    assert keras_internals.compile_arguments(model) == {}

    model.compile(loss="mse", loss_weights=[2.0], weighted_metrics=[metric])

    found = keras_internals.compile_arguments(model)
    assert (found["loss"], found["loss_weights"]) == ("mse", [2.0])
    assert found["weighted_metrics"][0] is metric and found["metrics"] is None


def test_metrics_say_which_way_they_improve():
    metrics = keras.metrics.AUC(), keras.metrics.MeanSquaredError(), keras.metrics.Sum()

    assert list(map(keras_internals.higher_is_better, metrics)) == [True, False, None]


class Decoder(keras.Layer):
    """Names its parts as keras-hub's Llama does."""

    def __init__(self):
        super().__init__()
        self._self_attention_layer = keras.layers.Dense(3)
        self._self_attention_scale = 2.0

    def call(self, x):
        return self._self_attention_scale * self._self_attention_layer(x)


def test_a_duplicate_keeps_attributes_named_like_tensorflows_own(tmp_path):
    x, layer = np.ones((2, 4), "float32"), Decoder()
    expected = layer(x).numpy()

    copy = keras_internals.duplicate(layer)
    layer._self_attention_layer.kernel.assign(np.zeros((4, 3)))
    checkpoint = tf.train.Checkpoint(copy)
    checkpoint.restore(checkpoint.save(tmp_path / "copy")).assert_consumed()

    np.testing.assert_array_equal(copy(x), expected)
    assert not layer(x).numpy().any()


def test_a_patch_takes_effect_and_is_undone_even_after_an_error():
    layer, x = zoo.dense([[2.0]]), np.ones((1, 1), "float32")
    layer(x)
    before = dict(vars(layer))
    patch = keras_internals.patch(layer, call=lambda x: -x, use_bias="patched")

    with pytest.raises(KeyError), patch:
        assert (layer(x).numpy().item(), layer.use_bias) == (-1, "patched")
        raise KeyError

    assert layer(x).numpy().item() == 2
    assert vars(layer).keys() == before.keys() and layer.use_bias is True


def test_attributes_include_the_sublayers():
    block = zoo.Block()

    assert keras_internals.attributes(block)["up"] is block.up


def test_an_optimizers_slots_follow_the_order_of_its_weights():
    weights = [keras.Variable(np.zeros(size, "float32")) for size in (3, 2)]
    optimizer = keras.optimizers.Adam(beta_1=0.5, beta_2=0.75)
    assert keras_internals.optimized_weights(optimizer) == []

    optimizer.apply([tf.fill(3, 2.0), tf.fill(2, 4.0)], weights)

    found = keras_internals.optimized_weights(optimizer)
    assert list(map(id, found)) == list(map(id, weights))
    slots = keras_internals.slot_lists(optimizer)
    assert [x.numpy().tolist() for x in slots["momentums"]] == [[1] * 3, [2] * 2]
    assert [x.numpy().tolist() for x in slots["velocities"]] == [[1] * 3, [4] * 2]


def test_exclusions_from_weight_decay_are_passed_on():
    weights = [keras.Variable(np.ones(1, "float32"), name=name) for name in "abc"]
    source, target = (keras.optimizers.SGD(1.0, weight_decay=0.5) for _ in range(2))
    source.exclude_from_weight_decay(weights[:1], ["b"])

    keras_internals.copy_decay_exclusions(source, target)

    target.apply([tf.zeros(1)] * 3, weights)
    assert [weight.numpy().item() for weight in weights] == [1, 1, 0.5]


def test_a_shallow_copy_shares_the_weights_and_leaves_the_settings():
    layer, x = zoo.dense([[2.0]]), np.ones((1, 1), "float32")
    layer(x)

    other = keras_internals.shallow_copy(layer, activation=keras.ops.square)
    layer.kernel.assign([[3.0]])

    assert [each(x).numpy().item() for each in (layer, other)] == [3, 9]


def test_a_layer_as_its_base_class_takes_that_ones_arguments():
    class Shifted(keras.layers.Dense):
        def call(self, x, shift):
            return super().call(x) + shift

        def build(self, x_shape):
            super().build(x_shape)

    layer, x = Shifted(1, kernel_initializer="ones"), np.ones((1, 2), "float32")
    assert layer(x, shift=5.0).numpy().item() == 7

    base = keras_internals.as_base_class(layer, keras.layers.Dense)

    assert type(base) is keras.layers.Dense and base.kernel is layer.kernel
    assert base(x).numpy().item() == 2


def test_a_replaced_variable_is_the_one_that_is_used_and_listed():
    layer, x = Decoder(), np.ones((1, 2), "float32")
    layer(x)
    old, new = layer.weights[0], keras.Variable(np.ones((2, 3), "float32"))

    keras_internals.replace_variable(layer, old, new)

    assert layer.trainable_weights[0] is new
    assert layer(x).numpy().tolist() == [[4, 4, 4]]


def test_seeds_that_were_set_aside_go_on_where_they_were():
    def draws():
        return [float(keras.random.normal(())), float(tf.random.normal(()))]

    keras.utils.set_random_seed(1)
    expected = draws(), draws()
    keras.utils.set_random_seed(1)
    first = draws()

    with keras_internals.set_seeds_aside():
        draws()
        keras.utils.set_random_seed(2)

    assert (first, draws()) == expected


def test_tensorflow_tells_whether_it_uses_onednn():
    asked = os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1"

    assert keras_internals.uses_onednn() is asked
