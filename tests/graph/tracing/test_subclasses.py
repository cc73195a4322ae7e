import keras
import numpy as np
import pytest
from keras import layers

import unitprune
from tests import zoo
from tests.graph.test_model_cases import assert_same, groups, zero

X = np.random.default_rng(0).normal(size=(64, 5)).astype("float32")


class Net(keras.Model):
    def __init__(self, extra=lambda self, x, training: x):
        super().__init__(name="net")
        self.stem, self.block = layers.Dense(4, name="stem"), zoo.Block(name="block")
        self.head, self.extra = layers.Dense(3, name="head"), extra
        self(X)

    def call(self, x, training=None):
        x = self.extra(self, self.stem(x), training)
        return self.head(keras.ops.relu(x + self.block(x, training=training)))


def test_a_subclass_becomes_a_plain_model_that_fits_saves_and_loads(tmp_path):
    model = zoo.randomized(Net())

    small = unitprune.remove_units(model, {"up": [0, 1], "stem": [3]})

    small.save(tmp_path / "small.keras")
    loaded = keras.saving.load_model(tmp_path / "small.keras")
    for layer, rows in (
        (model.block.down, [0, 1]),
        (model.block.up, [3]),
        (model.head, [3]),
    ):
        zero(layer.kernel, 0, rows)
    assert_same(loaded, model, X)
    assert type(loaded.get_layer("block")).__name__ == "Functional"
    assert not np.allclose(loaded(X, training=True), loaded(X)), (
        "dropout must still act"
    )
    loaded.compile("sgd", "mse")
    losses = loaded.fit(X, X[:, :3], epochs=5, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


def test_prune_and_the_pruner_take_a_subclass():
    model = Net()
    result = unitprune.prune(model, X, keep_macs=0.6)
    pruner = unitprune.UnitPruner(model, (X, np.arange(64) % 3))

    pruner.prune_layer("up", 0.5)

    assert unitprune.analyze(result.model).macs <= 0.6 * unitprune.analyze(model).macs
    assert_same(pruner.shrink(), model, X)


@pytest.mark.parametrize(
    "pack", [lambda a, b: {"x": a, "tokens": b}, lambda a, b: [a, b]]
)
def test_a_subclass_with_several_inputs_and_named_outputs(pack):
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.read, self.out = layers.Embedding(7, 5, name="read"), layers.Dense(2)

        def call(self, inputs):
            x, tokens = (
                (inputs["x"], inputs["tokens"]) if isinstance(inputs, dict) else inputs
            )
            return {
                "y": self.out(keras.ops.concatenate([x, self.read(tokens)[:, 0]], -1))
            }

    model, data = Pair(), pack(X, np.arange(128).reshape(64, 2) % 7)
    model(data)

    small = unitprune.remove_units(model, {"read": [1]}, data)

    zero(model.out.kernel, 0, [6])
    np.testing.assert_allclose(small(data)["y"], model(data)["y"], atol=1e-6)


def with_loss(self, x, training):
    self.add_loss(keras.ops.sum(x))
    return x


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (
            lambda self, x, training: 2 * x if training else x,
            "something else in training",
        ),
        (with_loss, "calls `add_loss`"),
    ],
)
def test_training_behaviour_is_kept_in_a_layer_and_reported_for_a_model(extra, message):
    inner, inputs = Net(extra), keras.Input((5,))
    x = layers.Dense(5, name="b")(layers.Dense(4, name="a")(inputs))
    outer = keras.Model(inputs, inner(x))

    with pytest.warns(UserWarning, match=message):
        small = unitprune.remove_units(inner, {"up": [0]})
    kept = unitprune.remove_units(outer, {"a": [0]})

    assert small.get_layer("block").get_layer("up").units == 5
    assert message in groups(outer)["b"].locked
    assert type(kept.get_layer("net")) is Net
    assert not set(map(id, kept.weights)) & set(map(id, outer.weights))


def test_a_train_step_is_reported():
    class Own(keras.Model):
        def train_step(self, data):
            return {}

    plain = zoo.mlp()

    with pytest.warns(UserWarning, match="has its own `train_step`"):
        unitprune.remove_units(Own(plain.inputs[0], plain.outputs[0]), {"a": [0]})


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (lambda self, x, training: x * float(np.std(x)), "cannot be traced"),
        (
            lambda self, x, training: x + x.shape[0] if x.shape[0] else x,
            "computes something else",
        ),
    ],
)
def test_what_cannot_be_traced_is_locked_or_refused_with_the_way_out(extra, message):
    inner, inputs = Net(), keras.Input((5,))
    outer = keras.Model(inputs, inner(layers.Dense(5, name="a")(inputs)))
    inner.extra, inner.compute_output_shape = extra, lambda shape: (shape[0], 3)

    with pytest.raises(ValueError, match=f"{message}.*layer of its own"):
        unitprune.analyze(inner)
    assert message in groups(outer)["a"].locked


def test_a_call_may_reshape_with_the_batch_size_and_sizes_stay_open():
    class Mixer(layers.Layer):
        def __init__(self):
            super().__init__()
            self.inner = layers.Dense(6, name="inner")

        def call(self, x):
            x = self.inner(x)
            return keras.ops.reshape(x, (keras.ops.shape(x)[0], -1, 3))

    model = zoo.chain((4, 2), Mixer(), layers.Dense(2, name="out"))
    free = zoo.chain((None, 4), zoo.Block(), layers.Dense(2))

    small = unitprune.remove_units(model, {"inner": [0]})
    any_length = unitprune.remove_units(free, {"up": [0]}, np.ones((1, 3, 4)))

    zero(model.get_layer("out").kernel, 0, [0])
    assert_same(small, model)
    zero(free.layers[0].down.kernel, 0, [0])
    assert_same(any_length, free, np.ones((3, 7, 4)))


def test_an_optional_input_stays_optional_even_for_a_composite_layer():
    class Fuse(keras.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.project = layers.Dense(5)

        def call(self, x, extra=None):
            return x if extra is None else x + self.project(extra)

    inputs = [keras.Input((5,)), keras.Input((5,), optional=True)]
    model = zoo.head(inputs, layers.Dense(6, name="hidden")(Fuse()(*inputs)))

    small = unitprune.remove_units(model, {"hidden": [2]})

    zero(model.get_layer("out").kernel, 0, [2])
    assert_same(small, model, [X, None])
    assert_same(small, model, [X, X])


class DirectWeights(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.last = layers.Dense(6, name="hidden"), layers.Dense(5)
        self.code = layers.Dense(4, "tanh", name="code")
        penalty = keras.regularizers.L2(0.5)
        self.scale = self.add_weight((6,), "he_uniform", regularizer=penalty)
        self.more = [self.add_weight((1, 5), "he_uniform"), self.add_weight((), "ones")]
        self(X)

    def call(self, x):
        x = self.last(keras.ops.tanh(self.hidden(x)) * self.scale) + self.more[0]
        return self.decode(self.code(x))

    def decode(self, x):
        x = keras.ops.matmul(x, keras.ops.transpose(self.code.kernel))
        return x * keras.ops.exp(self.more[1])


@pytest.mark.filterwarnings("error:Model")
def test_weights_that_a_model_uses_directly_stay_weights(tmp_path):
    model = DirectWeights()

    small = unitprune.remove_units(model, {"hidden": [2]})

    small.save(tmp_path / "small.keras")
    assert small.count_params() == model.count_params() - (5 + 1 + 1 + 5)
    assert len(small.trainable_weights) == len(model.trainable_weights)
    penalty = 0.5 * np.square(np.delete(model.scale.numpy(), 2)).sum()
    assert float(sum(small.losses)) == pytest.approx(penalty)
    zero(model.last.kernel, 0, [2])
    assert_same(small, model, X)
    loaded = keras.saving.load_model(tmp_path / "small.keras")
    np.testing.assert_allclose(loaded(X), small(X), atol=1e-6)
    before = small.get_weights()
    small.compile("sgd", "mse")
    small.train_on_batch(X, X)
    assert all((a != b).any() for a, b in zip(before, small.get_weights(), strict=True))


def test_prune_and_masks_follow_weights_that_are_used_directly():
    model = DirectWeights()
    result = unitprune.prune(model, X, keep_params=0.8, check_scaling=False)
    pruner = unitprune.UnitPruner(model, (X, np.arange(64) % 3))

    pruner.prune_layer("hidden", 0.5)
    model.scale.assign(2 * model.scale)

    assert result.report.after.params == result.model.count_params()
    assert 0.65 < result.model.count_params() / model.count_params() <= 0.8
    assert_same(pruner.shrink(), model, X)
