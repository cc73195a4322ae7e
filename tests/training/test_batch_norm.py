import keras
import numpy as np

from unitprune.graph.tracing import tracer
from unitprune.training import batch_norm


def statistics(model, x):
    batches = [(x[:40], None), (x[40:], None), (100 + x, None)]
    return batch_norm.Statistics(tracer.trace_at(model, [(3,)]), lambda: batches, 2)


def test_they_become_those_of_one_epoch_and_nothing_else_changes():
    frozen = keras.layers.BatchNormalization(trainable=False, epsilon=0)
    nested = keras.Sequential([keras.Input((3,)), keras.layers.BatchNormalization()])
    model = keras.Sequential(
        [keras.Input((3,)), frozen, nested, keras.layers.Dropout(0.5)]
    )
    norm = nested.layers[0]
    x = np.sort(np.random.default_rng(0).normal(5, 3, (50, 3)), 0).astype("float32")
    before = {id(variable): variable.numpy() for variable in model.variables}

    with statistics(model, x).fitted():
        np.testing.assert_allclose(norm.moving_mean, x.mean(0), rtol=1e-5)
        np.testing.assert_allclose(norm.moving_variance, x.var(0), rtol=1e-5)
        np.testing.assert_equal(frozen.get_weights()[2:], [np.zeros(3), np.ones(3)])

    assert norm.momentum == 0.99
    np.testing.assert_equal({id(v): v.numpy() for v in model.variables}, before)


def test_a_shared_layer_keeps_its_mix_of_both_calls():
    norm, inputs = keras.layers.BatchNormalization(), keras.Input((3,))
    model = keras.Model(inputs, norm(inputs) + norm(inputs * 9))

    statistics(model, np.ones((50, 3), "float32")).fit()

    np.testing.assert_array_equal(norm.moving_mean, 0)
