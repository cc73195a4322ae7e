import keras
import numpy as np
import pytest
from keras import layers

import unitprune
from tests import zoo
from unitprune import Plan


class Encoder(keras.Layer):
    """A transformer layer that is opened, and whose mask only attention reads."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.attention = layers.MultiHeadAttention(2, 4, name="attention")
        self.norms = [layers.LayerNormalization() for _ in range(2)]
        self.up, self.down = layers.Dense(12, "gelu"), layers.Dense(8, name="down")

    def call(self, x, allowed):
        normed = self.norms[0](x)
        x = x + self.attention(normed, normed, attention_mask=allowed[:, None, :] > 0)
        return x + self.down(self.up(self.norms[1](x)))


def transformer():
    tokens, allowed = keras.Input((5, 8)), keras.Input((5,))
    x = Encoder(name="second")(Encoder(name="first")(tokens, allowed), allowed)
    return zoo.randomized(keras.Model([tokens, allowed], layers.Dense(2)(x)))


def bottleneck(x, name, shortcut=None):
    branch = zoo.conv(3, activation="relu")(zoo.conv(3, None, 1, activation="relu")(x))
    branch = layers.BatchNormalization()(zoo.conv(6, name, 1)(branch))
    return layers.ReLU()(layers.Add()([x if shortcut is None else shortcut, branch]))


def resnet():
    inputs = keras.Input((4, 4, 2))
    x = bottleneck(inputs, "projected", zoo.conv(6, None, 1)(inputs))
    x = inner = bottleneck(bottleneck(x, "a"), "b")
    nested = keras.Sequential(
        [layers.DepthwiseConv2D(3, padding="same"), zoo.conv(6, "c", 1)]
    )
    return zoo.head(inputs, (x + nested(x)) + inner * 1)


def zero(layer):
    layer.set_weights([0 * weight for weight in layer.get_weights()])


def test_only_identity_shortcuts_with_no_block_inside_count():
    assert unitprune.analyze(resnet()).blocks == ("a", "b", "c")


def test_a_dropped_block_is_its_shortcut_and_takes_its_relu_along():
    model = zoo.randomized(resnet())

    small = unitprune.apply_plan(model, Plan(dropped=("a", "c")))

    norms = [x for x in model.layers if isinstance(x, layers.BatchNormalization)]
    zero(norms[1])
    zero(next(x for x in model.layers if isinstance(x, keras.Sequential)).layers[-1])
    x = zoo.batch(model)[0]
    np.testing.assert_allclose(zoo.predict(small, x), zoo.predict(model, x), 1e-5, 1e-5)
    assert len(small.layers) == len(model.layers) - 7


@pytest.mark.parametrize(
    "dropped",
    [("first/down",), ("second/attention",), ("second/attention", "second/down")],
)
def test_a_transformers_attention_and_mlp_go_on_their_own(dropped, tmp_path):
    model = transformer()

    small = unitprune.apply_plan(model, Plan(dropped=dropped))

    for name in dropped:
        outer, inner = name.split("/")
        zero(getattr(model.get_layer(outer), inner))
    small.save(tmp_path / "small.keras")
    x = [np.random.default_rng(0).normal(size=(3, 5, 8)), np.tri(3, 5, 1)]
    loaded = keras.saving.load_model(tmp_path / "small.keras")
    np.testing.assert_allclose(loaded(x), model(x), atol=1e-5)


def test_the_last_reader_of_an_input_stays():
    found = unitprune.analyze(transformer()).blocks

    assert found == ("first/down", "second/attention", "second/down")


def test_a_block_with_shared_weights_or_an_output_stays():
    inputs, shared = keras.Input((4,)), layers.Dense(4)
    x = inputs + shared(inputs)
    x = x + shared(x)

    assert unitprune.analyze(keras.Model(inputs, x + layers.Dense(4)(x))).blocks == ()
