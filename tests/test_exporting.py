import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from tests import tasks, zoo
from unitprune import exporting
from unitprune.backend import litert
from unitprune.conversion import graphs
from unitprune.graph.groups import discovery


def two_ended():
    image, number = (
        keras.Input((None, None, 2), name="image"),
        keras.Input((3,), name="number"),
    )
    pooled = keras.layers.GlobalAveragePooling2D()(zoo.conv(4)(image))
    joined = pooled + keras.layers.Dense(4)(number)
    model = keras.Model(
        {"image": image, "number": number},
        [keras.layers.Dense(2)(joined) for _ in range(2)],
    )
    rng = np.random.default_rng(0)
    return model, {
        "image": rng.normal(size=(5, 6, 6, 2)),
        "number": rng.normal(size=(5, 3)),
    }


@pytest.mark.parametrize("name", ["m.tflite", "m.onnx", "saved"])
@pytest.mark.parametrize("make", [lambda: (zoo.residual(), None), two_ended])
def test_every_format_is_checked_and_never_overwritten_unasked(tmp_path, name, make):
    model, data = make()

    done = exporting.export(model, tmp_path / name, data=data)

    assert done.difference < 1e-5 and [p.name for p in tmp_path.iterdir()] == [name]
    with pytest.raises(FileExistsError, match="--overwrite"):
        exporting.export(model, tmp_path / name, data=data)
    assert exporting.export(model, tmp_path / name, data=data, overwrite=True).size > 0


def test_only_the_saved_models_own_files_are_replaced(tmp_path):
    exporting.export(zoo.mlp(), tmp_path / "served")
    (tmp_path / "served" / "notes.txt").write_text("mine")

    exporting.export(zoo.mlp(), tmp_path / "served", overwrite=True)

    assert (tmp_path / "served" / "notes.txt").read_text() == "mine"


def test_int8_computes_in_eight_bits(tmp_path):
    model = zoo.chain((8, 8, 3), zoo.conv(64, activation="relu"), zoo.conv(64))
    x = zoo.batch(model, 50)[0]

    small = exporting.export(model, tmp_path / "small.tflite", data=x, int8=True)

    assert small.size < 0.35 * exporting.export(model, tmp_path / "float.tflite").size
    interpreter = Interpreter(str(small.path))
    types = [
        t["dtype"]
        for t in interpreter.get_tensor_details()
        if t["shape"].tolist() == [1, 8, 8, 64]
    ]
    assert np.int8 in types
    (output,) = interpreter.get_signature_runner()(
        **{model.inputs[0].name: x[:1]}
    ).values()
    np.testing.assert_allclose(output, zoo.predict(model, x[:1]), atol=0.05)


def test_a_wrong_export_is_not_written(tmp_path, monkeypatch):
    write, other = graphs.write, zoo.mlp()
    other.layers[-1].kernel.assign(other.layers[-1].kernel * 2)
    structure = discovery.open_model(other, None)[0]
    monkeypatch.setattr(graphs, "write", lambda _, *rest: write(structure, *rest))

    with pytest.raises(ValueError, match="nothing was written"):
        exporting.export(zoo.mlp(), tmp_path / "m.tflite")

    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.bin", {}, "Cannot tell the format"),
        ("m.onnx", {"int8": True}, "LiteRT"),
        ("m.tflite", {"int8": True}, "needs `data`"),
        ("m.tflite", {"integer_io": True}, "need `int8=True`"),
        ("m.tflite", {"batch_size": 0}, "at least 1"),
        ("m.onnx", {"memory": True}, "for LiteRT"),
        ("m.tflite", {"c_array": "m.txt"}, "must end in .c"),
        ("photos", {"overwrite": True}, "is something else"),
        ("missing/m.onnx", {}, "no writable folder"),
    ],
)
def test_bad_arguments(tmp_path, name, options, message):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "cat.jpg").touch()

    with pytest.raises((OSError, ValueError), match=message):
        exporting.export(zoo.mlp(), tmp_path / name, **options)


def test_the_files_own_metric_is_measured(tmp_path):
    model = zoo.MODELS["residual"]()
    x = zoo.batch(model, 60)[0]
    y = (zoo.predict(model, x).argmax(axis=1) + (np.arange(60) < 15)) % 3

    done = exporting.export(
        model, tmp_path / "m.tflite", validation_data=(x, y), metric="accuracy"
    )

    assert done.metrics == (0.75, 0.75)
    assert "Its accuracy is 0.75" in str(done)


@pytest.mark.parametrize("name", ["model.tflite", "model.onnx", "saved"])
def test_augmentation_stays_out_of_the_file(tmp_path, name):
    first = keras.layers.RandomFlip(), keras.layers.Rescaling(0.5)
    model = zoo.chain((4, 4, 3), *first, keras.layers.Flatten(), keras.layers.Dense(3))

    assert (
        exporting.export(model, tmp_path / name, data=zoo.batch(model)[0]).difference
        < 1e-5
    )


@pytest.mark.parametrize("name", ["m.tflite", "saved"])
def test_a_graph_that_stores_training_true_is_exported_at_inference(tmp_path, name):
    inputs = keras.Input((4, 4, 3))
    flipped = keras.layers.RandomFlip()(inputs, training=True)  # As Keras 3.15 does.
    model = keras.Model(inputs, keras.layers.Dense(3)(keras.layers.Flatten()(flipped)))

    exported = exporting.export(model, tmp_path / name, data=zoo.batch(model)[0])

    assert exported.difference < 1e-5


def with_a_large_feature(last, first=None):
    """A model that scales its input, and data in which 8 bits hold one feature."""
    x = np.random.default_rng(0).normal(size=(600, 3)) * [1, 1, 20_000] + [0, 0, 60_000]
    if first is None:
        first = keras.layers.Normalization()
        first.adapt(x)
    model = keras.Sequential([keras.Input((3,), name="table"), first, last])
    return model, x.astype("float32")


LAST_LAYERS = {
    "regression near 170": lambda: zoo.dense([[2.0], [1], [0.1]], [170.0]),
    "class of 3%": lambda: zoo.dense([[8.0], [0], [0]], [-15.0], activation="sigmoid"),
}


@pytest.mark.parametrize("last", LAST_LAYERS)
def test_int8_that_loses_the_task_is_not_written(last, tmp_path):
    scaling = keras.layers.Rescaling([1, 1, 5e-5], [0, 0, -3])
    model, x = with_a_large_feature(LAST_LAYERS[last](), scaling)
    message = r"nothing was written.*outputs of '\w+'.*activation_bits=16"

    with pytest.raises(ValueError, match=message):
        exporting.export(model, tmp_path / "m.tflite", data=x, int8=True)

    assert not list(tmp_path.iterdir())


def run_by_position(path, *inputs):
    interpreter = Interpreter(str(path))
    details = interpreter.get_input_details()
    for each, x in zip(details, inputs, strict=True):
        interpreter.resize_tensor_input(each["index"], x.shape)
    interpreter.allocate_tensors()
    for each, x in zip(details, inputs, strict=True):
        interpreter.set_tensor(each["index"], litert.quantized(x, each))
    interpreter.invoke()
    return [
        litert.dequantized(interpreter.get_tensor(each["index"]), each)
        for each in interpreter.get_output_details()
    ]


@pytest.mark.parametrize("integer_io", [False, True])
def test_a_normalization_comes_before_the_quantization(tmp_path, integer_io):
    model, x = with_a_large_feature(LAST_LAYERS["regression near 170"]())

    done = exporting.export(
        model, tmp_path / "m.tflite", data=x, int8=True, integer_io=integer_io
    )

    fed, expected = x, zoo.predict(model, x)
    assert list(done.normalization) == [model.inputs[0].name] * integer_io
    for mean, std in done.normalization.values():
        np.testing.assert_allclose(std.ravel(), x.std(axis=0), rtol=1e-3)
        fed = (x - mean) / std
    (found,) = run_by_position(done.path, fed)
    assert np.square(found - expected).mean() < 0.02 * expected.var()
    (details,) = Interpreter(str(done.path)).get_input_details()
    assert details["dtype"] == (np.int8 if integer_io else np.float32)


def test_columns_that_are_joined_and_then_normalized(tmp_path):
    rng = np.random.default_rng(0)
    x = [
        rng.normal(5e4, 1e4, (300, 1)).astype("f"),
        rng.normal(size=(300, 2)).astype("f"),
    ]
    normalization = keras.layers.Normalization()
    normalization.adapt(np.hstack(x))
    inputs = [keras.Input((1,), name="income"), keras.Input((2,), name="age")]
    joined = normalization(keras.layers.Concatenate()(inputs))
    model = keras.Model(inputs, zoo.dense([[1.0], [2], [3]])(joined))

    done = exporting.export(model, tmp_path / "m.tflite", data=x, int8=True)

    errors = run_by_position(done.path, *x)[0] - model(x).numpy()
    assert np.median(np.abs(errors)) < 0.05


@pytest.mark.parametrize("options", [{}, {"int8": True, "integer_io": True}])
def test_inputs_and_outputs_keep_their_order(tmp_path, options):
    inputs = [keras.Input((2,), name=name) for name in ("z", "my input", "a")]
    outputs = [zoo.dense(np.eye(2) * (i + 1))(inputs[i % 3]) for i in range(12)]
    model = keras.Model(inputs, outputs)
    x = list(np.random.default_rng(0).uniform(-1, 1, (3, 200, 2)).astype("f"))

    done = exporting.export(model, tmp_path / "m.tflite", data=x, **options)

    for found, expected in zip(run_by_position(done.path, *x), model(x), strict=True):
        np.testing.assert_allclose(found, expected, atol=0.4)


def test_16_bit_activations_hold_what_8_cannot(tmp_path):
    spread = zoo.dense([[1.0, 0], [0, 1000]], activation="elu", name="uneven")
    model = zoo.chain((2,), spread, zoo.dense([[1.0], [0]]))
    x = np.random.default_rng(0).uniform(size=(300, 2)).astype("f")

    with pytest.raises(ValueError, match=r"outputs of 'uneven'\. Pass"):
        exporting.export(model, tmp_path / "m.tflite", data=x, int8=True)
    done = exporting.export(
        model, tmp_path / "m.tflite", data=x, int8=True, activation_bits=16
    )

    assert done.judgement.agreements[0].explained > 0.99


@pytest.mark.parametrize("cell", [keras.layers.LSTM, keras.layers.GRU])
@pytest.mark.parametrize(
    ("steps", "options", "batch_size"),
    [(4, {}, None), (70, {}, 1), (4, {"batch_size": 3}, 3), (4, {"int8": True}, None)],
)
def test_recurrent_layers_in_litert(tmp_path, cell, steps, options, batch_size):
    model = zoo.chain((steps, 3), cell(8), keras.layers.Dense(2))
    x = zoo.batch(model, 100)[0]

    done = exporting.export(model, tmp_path / "m.tflite", data=x, **options)

    rows = x[: batch_size or 5]
    assert done.batch_size == batch_size
    np.testing.assert_allclose(
        run_by_position(done.path, rows)[0], model(rows), atol=0.05
    )


@pytest.mark.parametrize("name", ["m.tflite", "m.onnx", "saved"])
def test_gelu_groups_half_precision_a_space_and_a_batch_size(tmp_path, name):
    inputs = keras.Input((6, 6, 4), name="an image")
    x = zoo.conv(8, groups=2, activation="gelu")(inputs)
    x = zoo.conv(8, groups=8, dtype="mixed_bfloat16")(x)
    model = keras.Model(inputs, keras.layers.Dense(3, dtype="float32")(x))

    done = exporting.export(
        model, tmp_path / name, data=zoo.batch(model, 7)[0], batch_size=3
    )

    assert done.batch_size == 3 and done.difference < 0.02


@pytest.mark.parametrize(("name", "kind"), [("m.tflite", "LiteRT"), ("m.onnx", "ONNX")])
def test_what_a_format_cannot_hold_gets_one_line(tmp_path, name, kind):
    inputs = keras.Input((3, 3))
    model = keras.Model(inputs, keras.ops.linalg.eigh(inputs)[0])

    with pytest.raises(
        ValueError, match=rf"^{kind} cannot hold.*SelfAdjointEig[^\n]*$"
    ):
        exporting.export(model, tmp_path / name)


def test_int8_is_judged_on_examples_that_did_not_calibrate(tmp_path):
    heads = [
        tasks.Head("multiclass", name="tag"),
        tasks.Head("regression", name="size"),
    ]
    model = tasks.compile_for(tasks.build("padded", heads, as_dict=True), heads)
    data = tasks.labelled(model, heads, 400, 0)
    distinct = len(np.unique(data[0], axis=0))

    done = exporting.export(
        model, tmp_path / "m.tflite", data=data, int8=True, validation_data=data
    )

    assert done.examples == distinct - 256
    run = Interpreter(str(done.path)).get_signature_runner()
    tags = run(**{model.inputs[0].name: data[0].astype("int32")})["tag"].argmax(-1)
    own = np.mean((tags == data[1]["tag"])[data[0] > 0])
    assert done.metrics == pytest.approx((own, tasks.evaluate(model, heads, data)[0]))
    assert [x.output for x in done.judgement.agreements] == ["tag", "size"]


@pytest.mark.parametrize("name", ["m.tflite", "saved"])
def test_a_model_of_a_fixed_batch_size_is_checked_on_any_data(tmp_path, name):
    inputs = keras.Input((6,), batch_size=4)
    model = zoo.head(inputs, keras.ops.reshape(inputs, (4, 3, 2)))
    x = np.random.default_rng(0).normal(size=(14, 6))

    done = exporting.export(model, tmp_path / name, data=x)

    assert done.difference < 1e-5 and done.examples == 14


def test_an_export_leaves_a_stateful_layer_as_it_was(tmp_path):
    gru = keras.layers.GRU(2, stateful=True)
    model = keras.Sequential([keras.Input((3, 2), batch_size=2), gru])

    assert exporting.export(model, tmp_path / "saved").difference < 1e-5
    assert not gru.states[0].numpy().any()


def test_litert_gets_a_mixed_precision_model_in_float32(tmp_path):
    half = {"dtype": "mixed_float16"}
    inner = keras.Sequential([keras.layers.Dense(3, **half)])
    model = zoo.chain((5,), keras.layers.Dense(8, "relu", **half), inner)

    done = exporting.export(model, tmp_path / "m.tflite")

    (output,) = Interpreter(str(done.path)).get_output_details()
    assert output["dtype"] == np.float32 and done.difference < 5e-3
    assert model.layers[-2].compute_dtype == "float16"
