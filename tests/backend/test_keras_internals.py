"""If Keras changes something that it keeps private, the test for that use fails."""

import keras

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
