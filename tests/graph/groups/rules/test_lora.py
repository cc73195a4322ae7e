import keras
import numpy as np
import pytest
from keras import layers

import unitprune
from tests import zoo
from tests.graph.test_model_cases import assert_same, zero

KINDS = {
    "Dense": lambda: layers.Dense(6, "tanh", name="a"),
    "Embedding": lambda: layers.Embedding(5, 6, name="a"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_result_keeps_its_adapters_and_computes_the_same(kind):
    model = zoo.chain((3,), KINDS[kind](), layers.Dense(2, name="b"))
    first, last = model.layers
    for layer in model.layers:
        zoo.with_lora(layer)
    x = np.arange(12).reshape(4, 3) % 5

    small = unitprune.remove_units(model, {"a": [1, 4]})

    kept = [0, 2, 3, 5]
    expected = np.asarray(first(x))[..., kept] @ np.asarray(last.kernel)[kept]
    np.testing.assert_allclose(zoo.predict(small, x), expected, atol=1e-5)
    names = [[w.name for w in m.trainable_weights] for m in (small, model)]
    assert names[0] == names[1]
    assert (small.layers[1].lora_rank, small.layers[1].lora_alpha) == (2, 3)


def test_a_refit_goes_into_the_frozen_kernel_and_costs_include_the_adapter():
    # The first two units are equal, so a refit can make up for one of them.
    first = zoo.dense([[1, 1, 0], [0, 0, 1]], name="a")
    model = zoo.chain((2,), first, layers.Dense(4, name="b"))
    zoo.with_lora(model.get_layer("b"))
    x = zoo.batch(model, 200)[0]

    small = unitprune.prune(model, x, keep_units=0.7, check_scaling=False).model

    np.testing.assert_allclose(zoo.predict(small, x), zoo.predict(model, x), atol=0.02)
    old, new = (m.get_layer("b").lora_kernel_b.numpy() for m in (model, small))
    np.testing.assert_array_equal(old, new)
    assert unitprune.analyze(small).macs == 2 * 2 + 2 * 4 + 2 * 2 * 4


def test_attention_keeps_the_adapters_of_its_projections():
    inputs, attention = keras.Input((3, 4)), layers.MultiHeadAttention(3, 2, name="b")
    x = layers.Dense(5, name="a")(inputs)
    model = zoo.head(inputs, attention(x, x))
    for projection in (attention.query_dense, attention.output_dense):
        zoo.with_lora(projection)

    small = unitprune.remove_units(model, {"b": [1]})

    assert small.get_layer("b").query_dense.lora_kernel_a.shape == (5, 2, 2)
    assert len(small.trainable_weights) == len(model.trainable_weights)
    kernel, _, a, _ = attention.output_dense.weights
    for variable in (kernel, a):
        zero(variable, 0, [1])
    assert_same(small, model)
