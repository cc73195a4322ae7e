import keras
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
from keras import layers

import unitprune
from unitprune import pruner

RNG = np.random.default_rng(0)
IMAGES = RNG.normal(size=(24, 6, 6, 2)).astype(np.float32)
CLASSES = RNG.integers(0, 3, 24)
ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction=None)


def randomized(model, loss):
    rng = np.random.default_rng(1)
    for weight in model.weights:
        values = rng.normal(0, 0.4, weight.shape)
        weight.assign(1 + np.abs(values) if "variance" in weight.name else values)
    model.compile(loss=loss)
    return model


def residual():
    def unit(x, width, name):
        x = layers.Conv2D(width, 3, padding="same", name=name)(x)
        return layers.BatchNormalization(name=f"{name}_bn")(x)

    x = layers.Activation("tanh")(unit(inputs := keras.Input((6, 6, 2)), 4, "first"))
    x = x + unit(layers.Activation("tanh")(unit(x, 5, "inner")), 4, "back")
    x = layers.Flatten()(layers.Activation("tanh")(x))
    x = layers.Dense(6, "tanh", name="dense")(x)
    entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return randomized(keras.Model(inputs, layers.Dense(3)(x)), entropy), IMAGES, CLASSES


def padded_tags():
    body = layers.Dense(5, "relu", name="dense"), layers.Dense(2, "sigmoid")
    model = keras.Sequential(
        [keras.Input((5,)), layers.Embedding(9, 4, mask_zero=True), *body]
    )
    rng = np.random.default_rng(2)
    tokens = rng.integers(1, 9, (20, 5)) * (np.arange(5) < 3)
    return (
        randomized(model, "binary_crossentropy"),
        tokens,
        rng.integers(0, 2, (20, 5, 2)),
    )


def two_regressions():
    x = layers.Dense(6, "relu")(inputs := keras.Input((3,)))
    model = keras.Model(inputs, [layers.Dense(1)(x), layers.Dense(2)(x)])
    x = np.random.default_rng(3).normal(size=(20, 3)).astype(np.float32)
    return randomized(model, ["mse", "mae"]), x, (x[:, :1], x[:, 1:])


@pytest.mark.parametrize("case", [residual, padded_tags, two_regressions])
def test_the_oracle_equals_brute_force(case):
    model, x, y = case()

    def loss(each):
        return float(model.compute_loss(y=y, y_pred=each(x, training=False)))

    scores = unitprune.unit_scores(model, (x, y), "oracle")

    for name, values in scores.items():
        cuts = (unitprune.remove_units(model, {name: [i]}) for i in range(len(values)))
        expected = [abs(loss(cut) - loss(model)) for cut in cuts]
        assert max(expected) > 1e-3
        np.testing.assert_allclose(values, expected, atol=1e-5)


def test_the_gate_lies_before_the_nonlinearity():
    model, x, y = residual()
    gated = {
        "first": ["first_bn", "back_bn"],
        "inner": ["inner_bn"],
        "dense": ["dense"],
    }
    expected = dict.fromkeys(gated, 0)
    for index in range(len(x)):
        with tf.GradientTape(persistent=True) as tape:
            loss = ENTROPY(y[index : index + 1], model(x[index : index + 1]))
        for group, names in gated.items():
            # A gate scales the weights that come just before it.
            weights = [w for n in names for w in model.get_layer(n).trainable_weights]
            products = (w * tape.gradient(loss, w) for w in weights)
            rows = np.vstack([np.reshape(p, (-1, p.shape[-1])) for p in products])
            expected[group] += np.square(rows.sum(axis=0)) / len(x)

    scores = unitprune.unit_scores(model, (x, y), "gate_gradient")

    for group in gated:
        np.testing.assert_allclose(scores[group], expected[group], rtol=2e-3, atol=1e-8)


def test_apoz_counts_no_padding():
    model, tokens, _ = padded_tags()
    values = model.get_layer("dense")(model.layers[0](tokens)).numpy()[tokens > 0]

    scores = unitprune.unit_scores(model, tokens, "apoz", "dense")

    np.testing.assert_allclose(scores["dense"], (values != 0).mean(axis=0))


def test_a_fold_sees_every_activation_with_its_positions():
    model, x, _ = residual()

    def mean(stats):
        arrays = list(stats.activations())
        assert {each.ndim for each in arrays} == {2 if stats.name == "dense" else 4}
        return np.vstack([each.reshape(-1, stats.width) for each in arrays]).mean(
            axis=0
        )

    folded = unitprune.unit_scores(model, x, mean)

    for name, expected in unitprune.unit_scores(model, x, lambda s: s.mean).items():
        np.testing.assert_allclose(folded[name], expected, atol=1e-5)


def test_correlations_with_the_oracle():
    model, x, y = residual()
    norm, oracle = (
        list(unitprune.unit_scores(model, (x, y), name).values())
        for name in ("norm", "oracle")
    )

    def constant(stats):
        return np.ones(stats.width)

    found = unitprune.oracle_correlations(model, (x, y), ["norm", "oracle", constant])

    within = [
        scipy.stats.spearmanr(*pair)[0] for pair in zip(norm, oracle, strict=True)
    ]
    overall = scipy.stats.spearmanr(np.concatenate(norm), np.concatenate(oracle))[0]
    assert found["norm"] == pytest.approx((np.mean(within), overall))
    assert found["oracle"] == pytest.approx((1, 1)) and found["constant"] == (0, 0)


def test_scores_take_the_input_shapes_of_deadunits():
    shapes = {"dense": (None, 144)}
    for more, named in (([shapes], {}), ([], {"input_shapes": shapes})):
        arguments = {"dense": np.arange(6)}, False, ["dense"], 0.5, None, None, *more

        found = pruner.prune_model_with_scores(residual()[0], *arguments, **named)

        assert found["dense"][1].tolist() == [0, 0, 0, 1, 1, 1]
