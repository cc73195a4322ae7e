import keras
import pytest
import tensorflow as tf
from keras import layers, ops

import unitprune
from tests import zoo
from tests.graph.test_model_cases import assert_same, groups, zero


class DepthToSpace(layers.Layer):
    """As in keras.io's example of ESPCN."""

    def call(self, x):
        batch, height, width, depth = ops.shape(x)
        x = ops.reshape(x, [batch, height, width, 2, 2, depth // 4])
        x = ops.transpose(x, [0, 1, 3, 2, 4, 5])
        return ops.reshape(x, [batch, height * 2, width * 2, depth // 4])


def around(shuffle):
    inputs = keras.Input((4, 4, 2))
    x = shuffle(zoo.conv(12, "a", activation="sigmoid")(inputs))
    return zoo.randomized(keras.Model(inputs, zoo.conv(2, "b")(x)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda x: ops.depth_to_space(x, 2),
        lambda: layers.Lambda(lambda x: tf.nn.depth_to_space(x, 2)),
        DepthToSpace,
    ],
    ids=["operation", "lambda", "layer"],
)
def test_the_channels_of_one_output_channel_go_together(make):
    model = around(make())

    small = unitprune.remove_units(model, {"a": [4]})

    assert small.get_layer("a").filters == 8
    assert unitprune.analyze(small).macs == 16 * 9 * 2 * 8 + 64 * 9 * 2 * 2
    zero(model.get_layer("b").kernel, -2, [1])
    assert_same(small, model)


def test_space_to_depth_repeats_each_channel():
    model = around(lambda x: ops.space_to_depth(x, 2))

    small = unitprune.remove_units(model, {"a": [4]})

    zero(model.get_layer("b").kernel, -2, [4, 16, 28, 40])
    assert_same(small, model)


def test_channels_may_come_first():
    first = {"data_format": "channels_first"}
    inputs = keras.Input((2, 3, 3))
    x = ops.depth_to_space(zoo.conv(12, "a", **first)(inputs), 2, **first)
    model = keras.Model(inputs, zoo.conv(2, "b", **first)(x))

    small = unitprune.remove_units(model, {"a": [0]})

    zero(model.get_layer("b").kernel, -2, [0])
    assert_same(small, model)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Lambda(lambda x: ops.depth_to_space(x, 2)[..., ::-1]),
        lambda: layers.Lambda(lambda x: ops.depth_to_space(x, 2), (8, 8, 3)),
    ],
    ids=["another order", "a fixed width"],
)
def test_a_layer_that_only_resembles_one_is_locked(make):
    assert "(Lambda)" in groups(around(make()))["a"].locked
