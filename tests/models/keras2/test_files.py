import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from tests.models.keras2.writers import (
    functional,
    given,
    layer,
    on,
    sequential,
    write_archive,
    write_hdf5,
)
from unitprune.models import model_files, model_load

pytestmark = pytest.mark.filterwarnings("ignore")


def draw(*shapes):
    rng = np.random.default_rng(len(shapes))
    return [rng.uniform(0.1, 1, shape).astype("float32") for shape in shapes]


def load(path):
    return model_load.Stored.find(path).as_saved()


def assert_computes(model, x, expected, tmp_path):
    """Also once Keras 3 has saved and loaded it."""
    model.save(tmp_path / "again.keras")
    for each in (model, keras.saving.load_model(tmp_path / "again.keras")):
        np.testing.assert_allclose(each(x), expected, rtol=1e-4, atol=1e-5)


NESTED = sequential(
    "all",
    sequential(
        "base",
        layer("Dense", "a", units=3, batch_input_shape=[None, 2]),
        layer("BatchNormalization", "norm", axis=[1], epsilon=0.5),
        layer("Dense", "b", units=3),
    ),
    sequential("head", layer("LeakyReLU", "leaky", alpha=0.5)),
)
X, A, A0, GAMMA, BETA, MEAN, VARIANCE, B, B0 = draw((4, 2), (2, 3), *[3] * 5, (3, 3), 3)
B0 -= 2
_linear = ((X @ A + A0 - MEAN) / np.sqrt(VARIANCE + 0.5) * GAMMA + BETA) @ B + B0
NESTED_OUTPUT = np.maximum(_linear, _linear / 2)


@pytest.mark.parametrize("name", ["m.h5", "m.keras", "m"])
def test_nested_sequentials_in_hdf5_by_any_name(tmp_path, name):
    weights = {"base": [A, A0, GAMMA, BETA, B, B0, MEAN, VARIANCE]}

    model = load(write_hdf5(tmp_path / name, NESTED, weights))

    assert_computes(model, X, NESTED_OUTPUT, tmp_path)


def test_a_keras_2_archive(tmp_path):
    weights = {
        "layers/sequential/layers/dense": [A, A0],
        "layers/sequential/layers/batch_normalization": [GAMMA, BETA, MEAN, VARIANCE],
        "layers/sequential/layers/dense_1": [B, B0],
    }

    model = load(write_archive(tmp_path / "m.keras", NESTED, weights))

    assert_computes(model, X, NESTED_OUTPUT, tmp_path)
    weights.popitem()
    with pytest.raises(ValueError, match="has 6 of the model's 8 weights"):
        load(write_archive(tmp_path / "m.keras", NESTED, weights))


def test_a_saved_model_loads_if_keras_2_wrote_it(tmp_path):
    root = tf.train.Checkpoint()
    root.variables = list(map(tf.Variable, [A, A0, GAMMA, BETA, MEAN, VARIANCE, B, B0]))
    tf.saved_model.save(root, str(tmp_path))
    with pytest.raises(ValueError, match=r"only a TensorFlow graph.*model\.save"):
        load(tmp_path)
    graph = tmp_path / "saved_model.pb"
    proto = saved_model_pb2.SavedModel.FromString(graph.read_bytes())
    top = proto.meta_graphs[0].object_graph_def.nodes[0]
    top.user_object.metadata = json.dumps(NESTED)
    graph.write_bytes(proto.SerializeToString())

    assert_computes(load(tmp_path), X, NESTED_OUTPUT, tmp_path)


def test_tensorflow_operations(tmp_path):
    def op(name, function, *call):
        return layer("TFOpLambda", name, call, function=function)

    everything = {"start": None, "stop": None, "step": None}
    config = functional(
        given("x", 2),
        layer("Dense", "a", on("x"), units=3, use_bias=False),
        layer("Dense", "b", on("a"), units=3, use_bias=False),
        op("sum", "__operators__.add", "a", 0, 0, {"y": ["b", 0, 0], "name": None}),
        op("less", "math.subtract", "_CONSTANT_VALUE", -1, 1.0, {"y": ["sum", 0, 0]}),
        op("scaled", "math.truediv", "less", 0, 0, {"y": [1, 2, 4]}),
        op("both", "concat", *on("scaled", "x", axis=-1)),
        op(
            "part",
            "__operators__.getitem",
            *("both", 0, 0, {"slice_spec": [everything, {**everything, "start": 1}]}),
        ),
        outputs=["part"],
    )

    model = load(write_hdf5(tmp_path / "m.h5", config, {"a": [A], "b": [B]}))

    scaled = (1 - (X @ A + X @ A @ B)) / [1, 2, 4]
    assert_computes(model, X, np.hstack([scaled, X])[:, 1:], tmp_path)


def test_names_that_keras_3_refuses_or_would_give_to_an_operation(tmp_path):
    keras.backend.clear_session(free_memory=False)
    config = functional(
        given("x", 2),
        layer("Dense", "block/dense", on("x"), units=3, use_bias=False),
        layer("Add", "add", on("block/dense", "block/dense")),
        layer("TFOpLambda", "op", ["add", 0, 0, {"y": 1.0}], function="math.add"),
        outputs=["op"],
    )

    model = load(write_hdf5(tmp_path / "m.h5", config, {"block/dense": [A]}))

    assert_computes(model, X, 2 * X @ A + 1, tmp_path)


def test_attention(tmp_path):
    attention = layer(
        "MultiHeadAttention",
        "heads",
        on("x", value=["x", 0, 0]),
        num_heads=1,
        key_dim=4,
        use_bias=False,
        query_shape=[None, 3, 2],
    )
    config = functional(given("x", 3, 2), attention, outputs=["heads"])
    x, *weights = draw((5, 3, 2), *[(2, 1, 4)] * 3, (1, 4, 2))

    model = load(write_hdf5(tmp_path / "m.h5", config, {"heads": weights}))

    query, key, value = (x @ kernel[:, 0] for kernel in weights[:3])
    scores = np.exp(query @ key.transpose(0, 2, 1) / 2)
    expected = scores / scores.sum(-1, keepdims=True) @ value @ weights[3][0]
    assert_computes(model, x, expected, tmp_path)


def test_padding_stays_masked_through_stacked_recurrent_layers(tmp_path):
    def both_ways(name, **options):
        inner = layer("LSTM", f"{name}_lstm", units=2, time_major=False, **options)
        return layer("Bidirectional", name, layer=inner)

    config = sequential(
        "text",
        given("tokens", None),
        layer("Embedding", "e", input_dim=5, output_dim=4, mask_zero=True),
        both_ways("first", return_sequences=True),
        both_ways("second"),
    )
    table, *lstms = draw((5, 4), *[(4, 8), (2, 8), 8] * 4)
    weights = {"e": [table], "first": lstms[:6], "second": lstms[6:]}
    unpadded = keras.Sequential(
        [
            keras.Input((2,)),
            keras.layers.Embedding(5, 4),
            keras.layers.Bidirectional(keras.layers.LSTM(2, return_sequences=True)),
            keras.layers.Bidirectional(keras.layers.LSTM(2)),
        ]
    )
    unpadded.set_weights([table, *lstms])

    model = load(write_hdf5(tmp_path / "m.h5", config, weights))

    expected = unpadded(np.array([[3, 1]]))
    assert_computes(model, np.array([[3, 1, 0, 0]]), expected, tmp_path)


def test_the_loss_and_metrics_of_several_outputs(tmp_path):
    def wrapped(name, function):
        config = {"name": name, "dtype": "float32", "fn": function}
        return {"class_name": "MeanMetricWrapper", "config": config}

    heads = (layer("Activation", name, on("x"), activation="linear") for name in "pq")
    config = functional(given("x", 2), *heads, outputs="pq")
    entropy = {"reduction": "auto", "from_logits": True}
    training = {
        "loss": {
            "p": {"class_name": "SparseCategoricalCrossentropy", "config": entropy},
            "q": "mae",
        },
        "loss_weights": {"p": 1, "q": 0.5},
        # Keras 2 chose this function for "accuracy" if it had seen no labels yet.
        "metrics": [[wrapped("p_accuracy", "categorical_accuracy")], [None]],
        "weighted_metrics": [[None], [wrapped("q_mse", "mean_squared_error")]],
        "optimizer_config": {"class_name": "Custom>Adam", "config": {}},
    }
    x = np.log([[1.0, 3.0], [1.0, 3.0]])

    model = load(write_hdf5(tmp_path / "m.h5", config, {}, training))

    found = model.evaluate(x, [np.ones(2), x + 2], verbose=0, return_dict=True)
    assert found["loss"] == pytest.approx(-np.log(0.75) + 0.5 * 2)
    assert (found["p_accuracy"], found["q_mean_squared_error"]) == pytest.approx((1, 4))


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (layer("Lambda", "f", function=["code", None, None]), "'f' is a Lambda"),
        (layer("LocallyConnected1D", "f"), "LocallyConnected1D, which Keras 3 does"),
        (layer("TFOpLambda", "f", function="signal.rfft"), "operation signal.rfft"),
        (layer("Activation", "f", activation="hard_sigmoid"), "another slope"),
        (layer("GRU", "f", units=1, time_major=True), "no GRU with `time_major`"),
    ],
)
def test_a_refusal_gives_the_cause_and_how_to_convert(tmp_path, entry, cause):
    path = write_hdf5(tmp_path / "m.h5", sequential("m", given("x", 2, 2), entry), {})

    with pytest.raises(ValueError, match=f"{cause}.*Keras 2 file.*set_weights"):
        model_files.load_file(path)
