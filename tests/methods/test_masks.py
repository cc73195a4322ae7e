import keras
import numpy as np
import pytest
from keras import layers

import unitprune
from tests import zoo

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_masks_hold_under_fit_on_a_model_that_was_fitted_before(optimizer):
    model = zoo.convnet()
    x, y = zoo.batch(model)
    model.compile(optimizer, LOSS, jit_compile=False)
    model.fit(x, y, verbose=0)
    unit_pruner = unitprune.UnitPruner(model, (x, y))

    for layer in "ab":
        unit_pruner.prune_layer(layer, 0.5)
        model.fit(x, y, epochs=2, verbose=0)

    for mask in unitprune.masks(model):
        assert not mask.variable.numpy()[~mask.numpy()].any()
    assert model.get_layer("b").kernel.numpy().any((0, 1)).sum() == 3 * 3
    small = unit_pruner.shrink()
    np.testing.assert_allclose(zoo.predict(small, x), zoo.predict(model, x), atol=1e-5)


def test_masks_hold_on_the_averages_of_an_optimizer_that_comes_later():
    model = zoo.chain((3,), layers.Dense(4, "sigmoid", name="a"), layers.Dense(2))
    x, y = zoo.batch(model)
    unitprune.UnitPruner(model, (x, y)).prune_layer("a", 0.5)
    model.compile(keras.optimizers.Adam(use_ema=True), LOSS)

    model.fit(x, y, batch_size=4, verbose=0)

    assert model.layers[1].kernel.numpy().any(axis=1).sum() == 2


def test_the_users_constraint_still_applies_and_nan_is_cleared():
    last = layers.Dense(2, kernel_constraint=keras.constraints.UnitNorm(), name="b")
    model = zoo.chain((3,), layers.Dense(4, "sigmoid", name="a"), last)
    first_goes = lambda stats: np.arange(4)  # noqa: E731
    unitprune.UnitPruner(model, zoo.batch(model), first_goes).prune_layer("a", 0.25)

    constrained = last.kernel.constraint(
        np.float32([[np.nan] * 2, [3, 0], [4, 0], [0, 2]])
    )

    np.testing.assert_allclose(
        constrained, [[0, 0], [0.6, 0], [0.8, 0], [0, 1]], atol=1e-6
    )


def test_masks_are_shared_by_pruners_and_copied_by_add_biases():
    model = zoo.mlp()
    data = zoo.batch(model)
    first = unitprune.UnitPruner(model, data)
    first.prune_layer("a", 0.5)

    assert unitprune.UnitPruner(model, data).plan == first.plan
    assert unitprune.UnitPruner(unitprune.add_biases(model), data).plan == first.plan
