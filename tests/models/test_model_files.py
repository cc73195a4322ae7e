import keras
import numpy as np
import pytest

from tests import zoo
from unitprune.models import model_files, model_load

pytestmark = pytest.mark.filterwarnings("ignore")

X = np.random.default_rng(0).normal(size=(8, 3))
Y = {"p": (X[:, :1] > 0) * 1.0, "q": X[:, 1:]}


def two_heads():
    x = keras.Input((3,))
    heads = {"p": keras.layers.Dense(1, name="p"), "q": keras.layers.Dense(2, name="q")}
    return keras.Model(x, {name: head(x) for name, head in heads.items()})


def reloaded(model, path):
    model.save(path)
    return model_load.Stored.find(path).as_saved()


def figures(model, y=Y):
    return model.evaluate(
        X, y, sample_weight=np.arange(8.0), verbose=0, return_dict=True
    )


def own(y_true, y_pred):
    return keras.ops.mean(y_pred, axis=-1)


class Own(keras.metrics.MeanSquaredError):
    pass


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_a_model_comes_back_as_it_was_compiled(tmp_path, name):
    model = two_heads()
    model.compile(
        "sgd",
        {"p": keras.losses.BinaryCrossentropy(from_logits=True), "q": "mse"},
        loss_weights={"p": 2.0, "q": 0.25},
        metrics={"p": ["accuracy", keras.metrics.AUC(from_logits=True, name="auc")]},
        weighted_metrics={"q": [keras.metrics.MeanAbsoluteError()]},
    )

    loaded = reloaded(model, tmp_path / name)

    assert figures(loaded) == pytest.approx(figures(model))
    assert not model_load.get_model(load_path=tmp_path / name).compiled


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_what_is_unknown_is_left_out_and_named(tmp_path, name, caplog, monkeypatch):
    model = two_heads()
    model.compile("sgd", {"p": own, "q": "mse"}, metrics={"q": [Own(), "mae", own]})

    loaded = reloaded(model, tmp_path / name)

    assert loaded.loss == {"p": None, "q": "mse"}
    assert loaded.get_compile_config()["metrics"] == {"q": ["mae"]}
    assert "the loss 'own', the metric 'Own', the metric 'own'" in caplog.text
    for each in (own, Own):
        monkeypatch.setitem(keras.saving.get_custom_objects(), each.__name__, each)
    known = model_files.load_file(tmp_path / name, compile=True)
    assert figures(known) == pytest.approx(figures(model))


def test_a_lambda_as_a_loss_is_never_run_nor_a_nested_models_loss(tmp_path, caplog):
    inner = zoo.chain((3,), keras.layers.Dense(2))
    inner.compile("sgd", own)
    model = zoo.chain((3,), inner)
    model.compile("sgd", lambda y_true, y_pred: 1 / 0)

    loaded = reloaded(model, tmp_path / "m.keras")

    assert not loaded.compiled and "the loss '<lambda>'" in caplog.text
    np.testing.assert_array_equal(loaded(X), model(X))


@pytest.mark.parametrize(("name", "other"), [("m.h5", "m.keras"), ("m.keras", "m.h5")])
def test_the_content_tells_the_format(tmp_path, name, other):
    model = two_heads()
    model.save(tmp_path / name)

    loaded = model_files.load_file((tmp_path / name).rename(tmp_path / other))

    np.testing.assert_equal(loaded.get_weights(), model.get_weights())


def test_weights_alone_are_named_as_such(tmp_path):
    two_heads().save_weights(tmp_path / "m.weights.h5")

    with pytest.raises(ValueError, match="holds no architecture"):
        model_files.load_file(tmp_path / "m.weights.h5")
