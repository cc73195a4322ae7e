"""Recipes under optimizers that wrap others, or that treat their slots unusually."""

import keras
import numpy as np
import pytest

from tests.recipes.helpers import STEPS, X, Y, fit, gm, kernel, manager, mlp, zeros
from unitprune import recipes

optimizers = keras.optimizers
needs_multi = pytest.mark.skipif(
    not hasattr(optimizers, "MultiOptimizer"), reason="This Keras has none."
)


def multi(first, rest):
    return optimizers.MultiOptimizer(lambda v: first if "a/" in v.path else rest)


@needs_multi
@pytest.mark.parametrize("scaled", [False, True])
def test_the_averages_inside_a_multi_optimizer_are_masked(scaled):
    adam = optimizers.Adam(use_ema=True)
    optimizer = multi(adam, optimizers.SGD(0.1, 0.9, use_ema=True))
    model = mlp(optimizers.LossScaleOptimizer(optimizer) if scaled else optimizer)

    fit(model, manager(gm(final_sparsity=0.5, end_epoch=1)).callback(), epochs=2)

    assert [zeros(model, name) for name in ("a", "b", "out")] == [80, 120, 18]
    slots = [v.numpy() for v in adam.variables if v.shape == (8, 20)]
    assert [np.array_equal(x == 0, kernel(model) == 0) for x in slots] == [True] * 3


@needs_multi
def test_rate_and_decay_reach_each_optimizer_of_a_multi_optimizer():
    both = optimizers.AdamW(), optimizers.SGD(momentum=0.5)
    model = mlp(multi(*both))
    rate = recipes.SetLearningRateModifier(learning_rate=0.25)
    decay = recipes.SetWeightDecayModifier(weight_decay=0.125)
    freezing = recipes.TrainableParamsModifier(params=["a.weight"], trainable=False)

    fit(model, manager(rate, decay).callback(), epochs=1)

    assert [float(each.learning_rate.numpy()) for each in both] == [0.25, 0.25]
    assert [each.weight_decay for each in both] == [0.125, 0.25]
    with pytest.raises(ValueError, match="`MultiOptimizer` cannot change"):
        fit(model, manager(freezing).callback())


def test_weights_that_ftrl_gets_back_stay_finite():
    model = mlp(optimizers.Ftrl(0.1))
    x = X * (np.arange(8) > 0)  # The weights of the first input get no gradient.
    callback = manager(gm(end_epoch=1, leave_enabled=False)).callback()

    model.fit(x, Y, 4, epochs=2, verbose=0, callbacks=[callback])

    assert all(np.isfinite(w).all() for w in model.get_weights())
    assert zeros(model, "b") == 0


@pytest.mark.parametrize("nesterov", [False, True])
def test_weight_decay_under_momentum_is_as_strong_as_pytorchs(nesterov):
    model = mlp()
    model.compile(
        optimizers.SGD(0.1, 0.9, nesterov),
        lambda y, out: 0 * keras.ops.sum(out, axis=-1),
    )
    before = kernel(model)
    decay = recipes.SetWeightDecayModifier(weight_decay=1e-3)

    fit(model, manager(decay).callback(), epochs=1)

    # One step of torch.optim.SGD, once its momentum has built up.
    weight, buffer = 1.0, 0.0
    for _ in range(200):
        buffer = 0.9 * buffer + 1e-3 * weight
        step = 0.1 * (1e-3 * weight + 0.9 * buffer if nesterov else buffer)
        share, weight = step / weight, weight - step
    lost = 1 - (kernel(model) / before) ** (1 / STEPS)
    np.testing.assert_allclose(lost, share, rtol=0.02)
