import keras
import numpy as np
import pytest
import scipy.optimize
from keras import constraints, layers

import unitprune
from tests import zoo
from unitprune.methods.repair import constraints as constrained

RNG = np.random.default_rng(0)
X = (RNG.normal(size=(400, 3)) @ RNG.normal(size=(3, 6))).astype("float32")
ROWS = X + 0.3 * RNG.normal(size=X.shape) + 1
KERNEL, BIAS = RNG.normal(size=(6, 1)), np.array([-2.0])


def error(kernel, bias):
    return np.square(ROWS @ (kernel - KERNEL) + bias - BIAS).mean()


def test_a_fit_without_negative_weights_matches_scipys():
    design = np.column_stack([ROWS, np.ones(len(ROWS))])
    best, _ = scipy.optimize.nnls(design, (ROWS @ KERNEL + BIAS)[:, 0])

    def clip(values):
        return np.maximum(values, 0)

    kernel, bias = constrained.nearest_layer(ROWS, KERNEL, BIAS, clip, clip)

    assert min(kernel.min(), bias.min()) >= 0
    assert error(kernel, bias) == pytest.approx(error(best[:-1, None], best[-1]), 0.01)


@pytest.mark.parametrize("length", [0.5, 1.5])
def test_a_fit_on_a_sphere_matches_scipys(length):
    def rescale(values):
        return values * length * np.linalg.norm(KERNEL) / np.linalg.norm(values)

    best = scipy.optimize.minimize(
        lambda w: error(rescale(w[:-1, None]), w[-1]), np.append(KERNEL, BIAS)
    )

    kernel, bias = constrained.nearest_layer(ROWS, KERNEL, BIAS, rescale, None)

    np.testing.assert_allclose(rescale(kernel), kernel)
    assert error(kernel, bias) == pytest.approx(best.fun, 0.03)


@pytest.mark.parametrize(
    "constraint",
    [constraints.UnitNorm(), constraints.MaxNorm(0.5, axis=1), constraints.NonNeg()],
    ids=type,
)
def test_the_refit_satisfies_constraints_and_beats_enforcing_them_later(constraint):
    def build(**options):
        return zoo.chain(
            (6,),
            layers.Dense(16, "relu", **options),
            layers.Dense(16, **options),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.Dense(3, **options),
        )

    def enforce(model):
        for kernel in (w for w in model.weights if w.name == "kernel"):
            kernel.assign(constraint(kernel))

    model, free = zoo.randomized(build(kernel_constraint=constraint)), build()
    enforce(model)
    free.set_weights(model.get_weights())

    small, later = (
        unitprune.prune(each, X, keep_units=0.5, check_scaling=False).model
        for each in (model, free)
    )

    for kernel in (w for w in small.weights if w.name == "kernel"):
        np.testing.assert_allclose(kernel.constraint(kernel), kernel.numpy(), atol=1e-5)
    enforce(later)
    errors = [np.square(each(X) - model(X)).mean() for each in (small, later)]
    assert errors[0] < errors[1]
    assert errors[0] < 0.1 * np.var(model(X), axis=0).mean()


def test_weights_that_the_refit_only_cuts_are_constrained_too():
    unit_rows = constraints.UnitNorm(axis=1)
    table = layers.Embedding(9, 8, embeddings_constraint=unit_rows)
    inputs = keras.Input((4,), dtype="int32")
    model = zoo.head(inputs, layers.GlobalAveragePooling1D()(table(inputs)))
    table.embeddings.assign(unit_rows(table.embeddings))
    tokens = np.random.default_rng(1).integers(0, 9, (99, 4))

    small = unitprune.prune(model, tokens, keep_units=0.5).model

    rows = small.layers[1].embeddings.numpy()
    assert rows.shape == (9, 4)
    np.testing.assert_allclose(np.linalg.norm(rows, axis=1), 1, 1e-5)


def test_a_constraint_that_is_made_for_the_old_shape_is_left_out():
    class FixedMask(constraints.Constraint):
        def __call__(self, weights):
            return weights * np.ones((8, 2), "float32")

    # Inputs of full rank, so that only the copies are redundant. With those of `X`, a
    # unit can be so near the span of two others that the ridge hides the difference.
    x = np.random.default_rng(1).standard_normal((400, 6), np.float32)
    twice = zoo.dense(np.tile(np.eye(6, 4), 2))
    model = zoo.chain((6,), twice, layers.Dense(2, kernel_constraint=FixedMask()))

    small = unitprune.prune(model, x, keep_units=0.5).model

    assert np.std(small(x) - model(x)) < 0.002 * np.std(model(x))
