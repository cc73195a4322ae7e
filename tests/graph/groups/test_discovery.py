import keras
import pytest
from keras import layers

import unitprune
from tests import zoo


def groups(model, data=None):
    return {group.name: group for group in unitprune.analyze(model, data).groups}


def test_a_residual_stream_is_one_group():
    found = groups(zoo.residual())

    assert list(found) == ["a", "inner_0", "inner_1", "out"]
    assert found["a"].producers == ("a", "outer_0", "outer_1")
    assert found["a"].consumers == ("inner_0", "inner_1", "out")
    assert [group.width for group in found.values()] == [5, 4, 4, 3]
    assert found["out"].locked == "they are a model output"


def test_shared_layers_and_models_tie_their_inputs():
    assert groups(zoo.shared())["a"].producers == ("a", "b")
    assert groups(zoo.shared_model())["a"].producers == ("a", "b")


def test_a_nested_layer_has_a_path_only_where_its_name_is_ambiguous():
    found = groups(zoo.nested())

    assert list(found) == ["a", "inner/block/a", "out"]
    assert found["a"].producers == ("a", "b")


def test_an_ambiguous_name_is_refused():
    parts = [keras.Sequential([layers.Dense(4, name="d")], name=name) for name in "pq"]

    with pytest.raises(ValueError, match="p/d, q/d"):
        unitprune.remove_units(zoo.chain((3,), *parts, layers.Dense(2)), {"d": [0]})


def test_unknown_layers_lock_only_their_own_units():
    found = groups(zoo.partly_unknown())

    assert found["a"].locked.startswith("'wrapped' (SpectralNormalization) scales its")
    assert "'double' (Lambda)" in found["b"].locked
    assert found["c"].locked is None


class Doubling(layers.Dense):
    def call(self, x):
        return 2 * super().call(x)


def cumulative(x):
    return keras.ops.cumsum(x, axis=-1)


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        (lambda x, inputs: x + inputs, "fixed width of a model input"),
        (lambda x, inputs: x[..., ::2], "with a step"),
        (lambda x, inputs: Doubling(4)(x), "has no pruning rule"),
        (lambda x, inputs: layers.Activation(cumulative)(x), "activation with no"),
        (lambda x, inputs: layers.Activation("glu")(x), "activation with no"),
        (lambda x, inputs: layers.BatchNormalization(axis=1)(x), "another axis"),
        (lambda x, inputs: layers.Dropout(0.5, (None, 1, 1, 4))(x), "noise_shape"),
        (lambda x, inputs: keras.ops.matmul(x, x), "sums over them"),
    ],
)
def test_what_cannot_be_followed_is_locked(after, reason):
    inputs = keras.Input((4, 4, 4))
    model = zoo.head(inputs, after(zoo.conv(4, "a")(inputs), inputs))

    assert reason in groups(model)["a"].locked
    with pytest.raises(ValueError, match=reason):
        unitprune.remove_units(model, {"a": [0]})


def test_a_layer_that_an_unknown_one_also_holds_is_locked():
    class Wrapper(layers.Layer):
        def __init__(self, inner):
            super().__init__(name="wrapper")
            self.inner = inner

        def call(self, x):
            return self.inner(x) if keras.ops.is_tensor(x) else None

    inputs, dense = keras.Input((3,)), layers.Dense(4, name="a")
    outputs = [layers.Dense(2)(dense(inputs)), Wrapper(dense)(inputs)]

    assert "shares their weights" in groups(keras.Model(inputs, outputs))["a"].locked


def test_softmax_makes_a_group_inexact_only_along_its_units():
    def group(axis):
        parts = layers.Dense(4, name="a"), layers.Softmax(axis), layers.Dense(2)
        return groups(zoo.chain((3, 5), *parts))["a"]

    assert "mixes the units" in group(-1).inexact
    assert group(1).inexact is None


def test_tracing_leaves_a_compiled_model_untouched():
    model = zoo.nested()
    model.compile("adam", lambda y, p: keras.ops.mean(p, axis=-1))
    before = [len(layer._inbound_nodes) for layer in model.layers]

    unitprune.remove_units(model, {"a": [0]})

    assert [len(layer._inbound_nodes) for layer in model.layers] == before


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: keras.Sequential([layers.Dense(2)]), "is not built"),
        (
            lambda: type("Mine", (keras.Model,), {"call": lambda self, x: x})(),
            "is not built",
        ),
        (lambda: "model.keras", "Expected a Keras 3 model, got builtins.str"),
        (lambda: zoo.chain((None, None, 3), zoo.conv(2)), "Pass `data=`"),
    ],
)
def test_models_that_cannot_be_traced(make, message):
    with pytest.raises(ValueError, match=message):
        unitprune.analyze(make())
