import gin
import keras
import numpy as np
import pytest
from keras import layers

import unitprune
from tests import stand_ins

X = np.random.default_rng(0).normal(size=(32, 5)).astype(np.float32)


def residual():
    """A regression with a stream of 4 units, and 3 inside its block."""
    x = layers.Dense(4, name="first")(inputs := keras.Input((5,)))
    inner = layers.BatchNormalization(name="norm")(layers.Dense(3, name="inner")(x))
    x = x + layers.Dense(4, name="back")(layers.ReLU()(inner))
    model = keras.Model(inputs, layers.Dense(2, name="head")(x))
    model.set_weights([np.random.uniform(0.2, 1, w.shape) for w in model.weights])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    return model


def lasso(model, with_stream=True):
    first, inner, norm, back, head = (
        [w.numpy() for w in model.get_layer(name).trainable_weights]
        for name in ("first", "inner", "norm", "back", "head")
    )
    stream = np.vstack([*first, inner[0].T, *back, head[0].T])
    block = np.vstack([*inner, *norm, back[0].T])
    return sum(
        np.linalg.norm(x, axis=0).sum() for x in [block, *[stream] * with_stream]
    )


@pytest.mark.parametrize(
    ("callback", "penalty"),
    [
        (lambda: unitprune.GroupLasso(0.5), lasso),
        (lambda: unitprune.GroupLasso(0.5, "first"), lambda x: lasso(x, False)),
        (
            lambda: unitprune.NetworkSlimming(0.5),
            lambda model: model.get_layer("norm").gamma.numpy().sum(),
        ),
    ],
)
def test_the_penalty_is_in_training_steps_only(callback, penalty):
    model, y = residual(), X[:, :2]
    config = model.get_config()

    def losses(*callbacks):
        found = model.fit(
            X, y, callbacks=list(callbacks), validation_data=(X, y), verbose=0
        )
        return found.history["loss"][0], found.history["val_loss"][0]

    (plain, _), (penalised, validation) = losses(), losses(callback())

    assert penalised - plain == pytest.approx(0.5 * penalty(model), rel=1e-3)
    assert validation == pytest.approx(model.evaluate(X, y, verbose=0))
    assert losses()[0] == pytest.approx(plain)
    assert "compute_loss" not in vars(model) and model.get_config() == config


def test_slimming_needs_batch_norm():
    model = keras.Sequential([keras.Input((5,)), layers.Dense(4), layers.Dense(2)])
    model.compile("sgd", "mse")

    with pytest.raises(ValueError, match="Use `GroupLasso`"):
        model.fit(X, X[:, :2], callbacks=[unitprune.NetworkSlimming()], verbose=0)


@pytest.mark.parametrize(
    ("name", "scorer"),
    [("NetworkSlimming", "bn_scale"), ("GroupLasso", "group_magnitude")],
)
def test_a_run_with_a_gin_binding(tmp_path, name, scorer):
    def sizes(folder):
        gin.parse_config("generic_convnet.bn_is_affine = True")
        model = keras.saving.load_model(
            stand_ins.train_digits(folder, epochs=2).model_path
        )
        assert not model.losses
        return unitprune.unit_scores(model, np.zeros((1, 8, 8, 1)), scorer)["conv_2"]

    stand_ins.use_batch_norm()
    plain = sizes(tmp_path / "plain")
    gin.parse_config(f"train_model.regularizer = @{name}()\n{name}.strength = 0.3")

    assert sizes(tmp_path / "sparse").mean() < 0.8 * plain.mean()
    with pytest.raises(ValueError, match="`regularizer` was None"):
        sizes(tmp_path / "plain")
