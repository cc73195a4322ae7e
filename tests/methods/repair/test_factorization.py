import keras
import numpy as np
import pytest
from keras import layers, ops

import unitprune
from tests import zoo
from tests.graph.test_model_cases import assert_same, groups, zero

USERS, ITEMS, WIDTH = 40, 30, 12
PAIRS = list(np.indices((USERS, ITEMS)).reshape(2, -1, 1))
PRODUCTS = {
    "Dot": lambda u, v: layers.Dot(1)([u, v]),
    "sum": lambda u, v: ops.sum(u * v, axis=-1, keepdims=True),
    "einsum": lambda u, v: ops.einsum("bk,bk->b", u, v)[:, None],
}


def factorization(product, **options):
    """Four strong factors and eight weak ones, mixed into every unit."""
    rng = np.random.default_rng(0)
    inputs = [keras.Input((1,), dtype="int32") for _ in range(2)]
    strengths = np.r_[1, 0.9, 0.8, 0.7, [0.2] * 8]
    mixing = rng.normal(size=(WIDTH, WIDTH)) + 3 * np.eye(WIDTH)
    sides = []
    for x, name, count, basis in zip(
        inputs, "uv", (USERS, ITEMS), (mixing, np.linalg.inv(mixing).T), strict=True
    ):
        factors = rng.normal(size=(count, WIDTH)) * strengths
        factors[:, 0] = 2  # The mean rating, which has no variance.
        table = layers.Embedding(count, WIDTH, name=name, **options)
        sides.append(layers.Flatten()(table(x)))
        table.embeddings.assign(factors @ basis)
    return keras.Model(inputs, product(*sides))


@pytest.mark.parametrize("form", PRODUCTS)
def test_embeddings_shrink_as_well_as_by_a_truncated_svd(form):
    model = factorization(PRODUCTS[form])
    weights, ratings = model.get_weights(), zoo.predict(model, PAIRS)

    result = unitprune.prune(model, PAIRS, keep_params=0.34, check_scaling=False)

    singular = np.linalg.svd(ratings.reshape(USERS, ITEMS), compute_uv=False)
    error = np.square(zoo.predict(result.model, PAIRS) - ratings).sum()
    assert error < 1.05 * np.square(singular[4:]).sum()
    assert (result.report.before.macs, result.report.after.macs) == (WIDTH, 4)
    np.testing.assert_equal(model.get_weights(), weights)


def test_constrained_factors_keep_their_basis():
    model = factorization(PRODUCTS["Dot"], embeddings_constraint="non_neg")

    result = unitprune.prune(model, PAIRS, keep_params=0.5, check_scaling=False)

    expected = model.get_weights()[0][:, result.plan.keep["u"]]
    np.testing.assert_array_equal(result.model.get_weights()[0], expected)


@pytest.mark.parametrize("normalize", [False, True])
def test_an_exact_cut_equals_zeroed_columns(normalize):
    model = factorization(lambda u, v: layers.Dot(1, normalize)([u, v]))
    assert groups(model)["u"].maskable

    small = unitprune.remove_units(model, {"v": [0, 7]})

    for name in "uv":
        zero(model.get_layer(name).embeddings, 1, [0, 7])
    assert_same(small, model, PAIRS)


def test_units_that_a_mask_would_not_zero_are_inexact():
    model = factorization(lambda u, v: layers.Dot(1)([ops.sigmoid(u), ops.exp(v)]))

    assert "(Dot) mixes the units" in groups(model)["u"].inexact
