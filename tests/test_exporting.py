import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from tests import tasks, zoo
from unitprune import exporting
from unitprune.exporting import writing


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
    write = writing.write
    other = zoo.chain((5,), keras.layers.Dense(3))
    monkeypatch.setattr(writing, "write", lambda model, *rest: write(other, *rest))

    with pytest.raises(ValueError, match="nothing was written"):
        exporting.export(zoo.mlp(), tmp_path / "m.tflite")

    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.bin", {}, "Cannot tell the format"),
        ("m.onnx", {"int8": True}, "LiteRT"),
        ("m.tflite", {"int8": True}, "needs `data`"),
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


def with_a_large_feature(last):
    """A model that normalises its input, and data in which 8 bits hold one feature."""
    x = np.random.default_rng(0).normal(size=(600, 3)) * [1, 1, 20_000] + [0, 0, 60_000]
    normalisation = keras.layers.Normalization()
    normalisation.adapt(x)
    return zoo.chain((3,), normalisation, last), x.astype("float32")


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (lambda: zoo.dense([[2.0], [1], [0.1]], [170.0]), r"explains -?\d\.\d%"),
        (
            lambda: zoo.dense([[8.0], [0], [0]], [-15.0], activation="sigmoid"),
            r"class 1 fares worst, and keeps 0 of",
        ),
    ],
    ids=["regression near 170", "class of 3%"],
)
def test_int8_that_loses_the_task_is_not_written(last, message, tmp_path):
    model, x = with_a_large_feature(last())

    with pytest.raises(ValueError, match=f"nothing was written.*{message}"):
        exporting.export(model, tmp_path / "m.tflite", data=x, int8=True)

    assert not list(tmp_path.iterdir())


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
