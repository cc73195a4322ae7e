import functools

import keras
import pytest
import sklearn.datasets
from keras import layers, losses

import unitprune
from tests import zoo
from unitprune import exporting

pytestmark = pytest.mark.usefixtures("brief_timings")

X, DIGITS = sklearn.datasets.load_digits(return_X_y=True)
X = (X / 16).astype("float32")
HEADS = {
    "logits": (10, None, losses.SparseCategoricalCrossentropy(True), DIGITS),
    "sigmoid": (1, "sigmoid", "binary_crossentropy", DIGITS > 4),
    "regression": (1, None, "mse", DIGITS.astype("float32")),
}


@functools.cache
def trained(kind, hidden="relu"):
    """An uncompiled MLP for flat images from 0 to 1."""
    keras.utils.set_random_seed(0)
    width, activation, loss, y = HEADS[kind]
    model = zoo.chain((64,), layers.Dense(32, hidden), layers.Dense(width, activation))
    model.compile(keras.optimizers.Adam(0.02), loss)
    model.fit(X, y, epochs=4, batch_size=64, verbose=0)
    return keras.Model(model.inputs[0], model.outputs[0])


@pytest.mark.parametrize(
    ("kind", "hidden", "labelled"),
    [
        ("logits", "relu", False),
        ("logits", "tanh", False),
        ("sigmoid", "relu", False),
        ("regression", "relu", True),
    ],
)
def test_raw_flat_pixels_are_refused(kind, hidden, labelled):
    data = (255 * X, HEADS[kind][-1]) if labelled else 255 * X

    with pytest.raises(ValueError, match=r"scaled wrongly.*from 0 to 255"):
        unitprune.prune(trained(kind, hidden), data, keep_macs=0.5)


def test_every_call_and_every_kind_of_data_is_checked(tmp_path):
    model = trained("logits")
    result = unitprune.prune(model, X, keep_macs=0.5)

    with pytest.raises(ValueError, match="The data seems to be scaled wrongly"):
        unitprune.finetune(result, 255 * X)
    with pytest.raises(ValueError, match="The data seems to be scaled wrongly"):
        exporting.export(model, tmp_path / "m.tflite", data=255 * X, int8=True)
    with pytest.raises(ValueError, match="`validation_data` seems to be scaled"):
        unitprune.prune(model, X, max_drop=0.1, validation_data=(255 * X, DIGITS))


def test_a_model_that_takes_raw_pixels_is_not_refused():
    inputs = keras.Input((64,))
    model = keras.Model(inputs, trained("logits")(layers.Rescaling(1 / 255)(inputs)))

    report = unitprune.prune(model, (255 * X, DIGITS), keep_macs=0.5).report

    assert report.agreements[0].value > 0.9


def test_quantities_that_vary_little_are_not_taken_for_constant_classes():
    position = layers.Rescaling(0.05, [40.7, -74])
    model = zoo.chain((6,), layers.Dense(16, "tanh"), layers.Dense(2), position)

    report = unitprune.prune(model, zoo.batch(model, 200)[0], keep_macs=0.75).report

    assert report.agreements[0].value > 0.95
