import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import zoo
from unitprune.inputs.examples import Examples

X, Y = np.arange(14, dtype="float32").reshape(7, 2), np.arange(7)
BATCHES = [(X[:2], Y[:2]), (X[2:], Y[2:])]


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return BATCHES[index]


@pytest.mark.parametrize(
    "data",
    [
        lambda: (X, Y),
        lambda: (X.tolist(), Y.tolist()),
        lambda: (tf.constant(X), tf.constant(Y), np.ones(7)),
        lambda: BATCHES,
        lambda: iter(BATCHES),
        lambda: tf.data.Dataset.from_tensor_slices((X, Y)).batch(4),
        Batches,
    ],
)
def test_every_form_gives_the_same_chunks_on_every_pass(data):
    examples = Examples(zoo.chain((2,), keras.layers.Dense(1)), data())
    assert examples.first(1).size == 1

    for _ in range(2):
        chunks = list(examples.chunks(3))
        assert [chunk.size for chunk in chunks] == [3, 3, 1]
        np.testing.assert_array_equal(np.concatenate([c.inputs[0] for c in chunks]), X)
        np.testing.assert_array_equal(np.concatenate([c.labels for c in chunks]), Y)


@pytest.mark.parametrize("data", [[X, -X], (X, -X), {"q": X, "p": -X}, ([X, -X], Y)])
def test_several_inputs_keep_their_order(data):
    inputs = [keras.Input((2,), name=name) for name in "qp"]
    model = keras.Model(inputs, inputs[0] + inputs[1])

    np.testing.assert_array_equal(Examples(model, data).first(7).inputs, [X, -X])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "empty"),
        (X[:0], "empty"),
        (X.T, r"takes batches of shape \(None, 2\)"),
        ((X, Y[:3]), "differ in length"),
        ("images.npy", "Expected data as arrays"),
        (tf.data.Dataset.from_tensor_slices((X, Y)), "Batch the data"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises(ValueError, match=message):
        Examples(zoo.chain((2,), keras.layers.Dense(1)), data).first(1)


@pytest.mark.parametrize(("most_bytes", "passes"), [(96, 2), (95, 4), (0, 4)])
def test_cached_examples_are_read_once_if_they_fit(most_bytes, passes):
    class Source:
        read = 0

        def __iter__(self):
            self.read += 1
            return iter(np.split(x, 4))

    x, source = np.arange(24, dtype="float32").reshape(8, 3), Source()
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    cached = Examples(model, source).cached(most_bytes)

    cached.first(1)  # A pass that is broken off must not count as all of them.
    for _ in range(3):
        np.testing.assert_equal(next(cached.chunks(9)).inputs[0], x)

    assert source.read == passes


@pytest.mark.parametrize("data", [{"a": X}, {"a": X, "b": None}])
def test_an_optional_input_needs_values_too(data):
    inputs = {name: keras.Input((2,), name=name, optional=name == "b") for name in "ab"}
    model = keras.Model(inputs, inputs["a"] + inputs["b"])

    with pytest.raises(ValueError, match=r"has no \['b'\].*optional ones too"):
        Examples(model, data).first(1)
