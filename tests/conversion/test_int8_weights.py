import keras
import numpy as np
import pytest
from keras import layers

from tests import zoo
from unitprune import exporting
from unitprune.conversion import bias_correction, equalization
from unitprune.graph.groups import discovery
from unitprune.inputs.examples import Chunk


def opened(model, x):
    return discovery.open_model(model, x)[0], Chunk([x], None)


def bounded():
    parts = zoo.conv(4), layers.ReLU(max_value=0.3), zoo.conv(4, activation="relu6")
    return zoo.chain((5, 5, 2), *parts, zoo.conv(3))


def norm_without_scale():
    norm = layers.BatchNormalization(scale=False)
    depthwise = layers.DepthwiseConv2D(2, depth_multiplier=2, activation="relu")
    parts = zoo.conv(4), norm, layers.PReLU(), depthwise, layers.Flatten()
    return zoo.randomized(zoo.chain((5, 5, 2), *parts, layers.Dense(3)))


@pytest.mark.parametrize("make", [*zoo.MODELS.values(), bounded, norm_without_scale])
def test_equalization_changes_no_output(make):
    model = make()
    x = np.abs(zoo.batch(model)[0]).astype(model.inputs[0].dtype)
    before = zoo.predict(model, x)

    equalization.equalize(*opened(model, x))

    np.testing.assert_allclose(zoo.predict(model, x), before, rtol=1e-3, atol=1e-4)


def test_equalization_saves_a_small_unit_beside_a_large_one(tmp_path, monkeypatch):
    sizes = np.array([1, 300.0])
    first = zoo.dense(np.diag(sizes), activation="relu")
    model = zoo.chain((2,), first, zoo.dense(1 / sizes[:, None]))
    x = np.random.default_rng(0).uniform(size=(300, 2)).astype("f")
    options = {"data": x, "int8": True, "overwrite": True}

    done = exporting.export(model, tmp_path / "m.tflite", **options)

    assert done.judgement.agreements[0].explained > 0.98
    assert (first.kernel.numpy() == np.diag(sizes)).all()
    monkeypatch.setattr(equalization, "equalize", lambda *unused: None)
    with pytest.raises(ValueError, match="loses too much"):
        exporting.export(model, tmp_path / "m.tflite", **options)


@pytest.mark.parametrize(
    "parts",
    [
        lambda: [layers.Dense(3)],
        lambda: [zoo.conv(3, use_bias=False), layers.BatchNormalization()],
        lambda: [layers.DepthwiseConv2D(3, depth_multiplier=2)],
        lambda: [zoo.conv(4, groups=4)],
    ],
)
def test_corrected_biases_cancel_the_mean_error_of_rounding(parts):
    model = zoo.randomized(keras.Sequential([keras.Input((5, 5, 4)), *parts()]))
    x = zoo.batch(model)[0] + 50
    kernel, before = model.layers[0].kernel, zoo.predict(model, x)
    exact = kernel.numpy()
    matrix = bias_correction.rounded(exact.reshape(-1, before.shape[-1]))

    def mean_error():
        kernel.assign(matrix.reshape(kernel.shape))
        error = (zoo.predict(model, x) - before).mean(axis=(0, 1, 2))
        kernel.assign(exact)
        return np.abs(error).max()

    uncorrected = mean_error()
    bias_correction.correct(*opened(model, x))

    assert mean_error() < 0.01 * uncorrected
