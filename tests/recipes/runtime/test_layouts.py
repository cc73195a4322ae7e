"""Mask patterns on layers whose kernels are not [..., inputs, outputs]."""

import keras
import numpy as np
import pytest
from keras import layers

import unitprune
from tests import zoo
from tests.recipes.helpers import gm, manager
from unitprune import recipes


def prune(model, mask_type, params="__ALL_PRUNABLE__", sparsity=0.5):
    modifier = gm(mask_type=mask_type, params=params, final_sparsity=sparsity)
    return manager(modifier).apply(model)


def weight(model, end):
    (found,) = [w.numpy() for w in model.weights if w.path.endswith(end)]
    return found


def attending(layer):
    inputs = keras.Input((3, 8))
    return zoo.head(inputs, layers.Flatten()(layer(inputs, inputs)))


def heads(**options):
    return attending(layers.MultiHeadAttention(4, 2, **options))


def einsum(equation, shape):
    return zoo.chain((4, 8), layers.EinsumDense(equation, shape))


# The model, the end of a kernel's path, its numbers of inputs and outputs, and the
# order of its axes that gives [..., inputs, outputs].
KERNELS = {
    "query": (heads, "query/kernel", (8, 8), (0, 1, 2)),
    "attention output": (heads, "output/kernel", (8, 8), (0, 1, 2)),
    "several output axes": (
        lambda: heads(output_shape=(2, 6)),
        "output/kernel",
        (8, 12),
        (0, 1, 2, 3),
    ),
    "shared keys": (
        lambda: attending(layers.GroupQueryAttention(3, 4, 2)),
        "key/kernel",
        (8, 6),
        (0, 1, 2),
    ),
    "transposed, of open size": (
        lambda: zoo.chain((None, None, 8), layers.Conv2DTranspose(6, 2)),
        "kernel",
        (8, 6),
        (0, 1, 3, 2),
    ),
    "grouped": (
        lambda: zoo.chain((5, 16), layers.Conv1D(6, 3, groups=2)),
        "kernel",
        (8, 6),
        (0, 1, 2),
    ),
    "pointwise": (
        lambda: zoo.chain((5, 4), layers.SeparableConv1D(6, 3, depth_multiplier=2)),
        "pointwise_kernel",
        (8, 6),
        (0, 1, 2),
    ),
    "einsum, turned": (lambda: einsum("abc,dc->abd", (4, 6)), "kernel", (8, 6), (1, 0)),
    "einsum, by position": (
        lambda: einsum("abc,cbd->abd", (4, 6)),
        "kernel",
        (8, 6),
        (1, 0, 2),
    ),
    "backward state": (
        lambda: zoo.chain((None, 3), layers.Bidirectional(layers.GRU(4, name="gru"))),
        "backward_gru/gru_cell/recurrent_kernel",
        (4, 12),
        (0, 1),
    ),
    "embedding": (
        lambda: zoo.chain((3,), layers.Embedding(6, 8, weights=[np.ones((6, 8))])),
        "embeddings",
        (8, 6),
        (1, 0),
    ),
}


def best_half(scores):
    return scores > np.median(scores)


def two_of_four(sizes):
    runs = sizes.reshape(len(sizes), -1, 4, sizes.shape[-1])
    return (runs > np.median(runs, axis=2, keepdims=True)).reshape(sizes.shape)


def tiles(sizes, outputs, inputs):
    shape = len(sizes), -1, inputs, sizes.shape[-1] // outputs, outputs
    stays = best_half(sizes.reshape(shape).mean(axis=(2, 4)))
    return stays.repeat(inputs, 1).repeat(outputs, 2)


EXPECTED = [
    ("2:4", two_of_four),
    ("block4", lambda sizes: tiles(sizes, 1, 4)),
    ([2, 4], lambda sizes: tiles(sizes, 2, 4)),
    ("channel", lambda x: best_half(np.square(x).sum(axis=(0, 2), keepdims=True))),
]


@pytest.mark.parametrize("name", KERNELS)
def test_patterns_follow_the_inputs_and_outputs(name):
    make, end, sizes, order = KERNELS[name]
    for mask_type, expected in EXPECTED:
        model, rng = make(), np.random.default_rng(0)
        model.set_weights([rng.normal(size=w.shape) for w in model.weights])
        before = weight(model, end).transpose(order).reshape(-1, *sizes)
        (path,) = [w.path for w in model.weights if w.path.endswith(end)]

        prune(model, mask_type, [path])

        after = weight(model, end).transpose(order).reshape(-1, *sizes)
        np.testing.assert_array_equal(after, before * expected(np.abs(before)))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: layers.DepthwiseConv1D(3, depth_multiplier=2),
        lambda: layers.Conv1D(8, 3, groups=4),
    ],
)
def test_a_depthwise_channel_has_all_its_copies(layer):
    model = zoo.chain((5, 4), layer())
    before = weight(model, "kernel").reshape(3, 4, 2)

    after = weight(prune(model, "channel"), "kernel").reshape(3, 4, 2)

    stays = best_half(np.square(before).sum(axis=(0, 2), keepdims=True))
    np.testing.assert_array_equal(after, before * stays)


def test_channel_keeps_one_and_passes_over_vectors():
    model = zoo.randomized(
        zoo.chain((5, 1), layers.Conv1D(4, 3, name="a"), layers.BatchNormalization())
    )

    prune(model, "channel", "__ALL__", 0.6)

    assert all(w.all() for w in model.get_weights())
    with pytest.raises(ValueError, match="a/bias has no input channels"):
        prune(model, "channel", ["a.bias"])


@pytest.mark.parametrize("params", ["__ALL_PRUNABLE__", ["a.weight"]])
def test_a_first_separable_convolution_loses_filters_and_no_input(params):
    inputs = keras.Input((5, 5, 3))
    model = zoo.head(inputs, layers.SeparableConv2D(10, 3, name="a")(inputs))

    narrow = unitprune.remove_masked(prune(model, "filter", params, 0.6))

    assert weight(model, "depthwise_kernel").all()
    assert narrow.get_layer("a").filters == 4


def test_a_depthwise_layer_loses_whole_filters_but_none_of_the_models_inputs():
    model = zoo.chain(
        (7, 2),
        layers.DepthwiseConv1D(3, name="first"),
        layers.Conv1D(10, 1),
        layers.DepthwiseConv1D(3, name="second"),
        layers.LayerNormalization(),
        layers.Dense(3),
    )
    before = weight(model, "second/kernel")
    norms = np.linalg.norm(before, axis=0)

    prune(model, "filter", sparsity=0.6)

    stays = norms > np.sort(norms.ravel())[5]
    np.testing.assert_array_equal(weight(model, "second/kernel"), before * stays)
    assert weight(model, "first/kernel").all()


def recurring(layer):
    inputs = keras.Input((3, 2))
    return zoo.head(inputs, layer(inputs))


def residual_transposed():
    inputs = keras.Input((3, 2))
    x = layers.Conv1D(4, 1)(inputs)
    x += layers.Conv1DTranspose(4, 3, padding="same", name="a")(x)
    return zoo.head(inputs, layers.Flatten()(x))


def grouped():
    inputs = keras.Input((3, 2))
    x = layers.Conv1D(8, 3, groups=2, name="a")(layers.Conv1D(4, 1)(inputs))
    return zoo.head(inputs, layers.Flatten()(x))


def one_key_head():
    return attending(layers.GroupQueryAttention(2, 4, 1, name="a"))


# The model, and for each kernel that makes layer a's units, a view with those last.
UNITS = {
    "attention": (
        lambda: heads(name="a"),
        dict.fromkeys(
            ("query/kernel", "key/kernel", "value/kernel"), lambda x: x.swapaxes(1, 2)
        ),
    ),
    "one key head": (one_key_head, {"query/kernel": lambda x: x.swapaxes(1, 2)}),
    "lstm": (
        lambda: recurring(layers.LSTM(4, name="a")),
        dict.fromkeys(("cell/kernel", "cell/recurrent_kernel"), np.asarray),
    ),
    "bidirectional": (
        lambda: recurring(layers.Bidirectional(layers.GRU(4, name="g"), name="a")),
        {
            f"{way}_g/gru_cell/{kernel}": np.asarray
            for way in ("forward", "backward")
            for kernel in ("kernel", "recurrent_kernel")
        },
    ),
    "transposed": (residual_transposed, {"a/kernel": lambda x: x.swapaxes(1, 2)}),
    "grouped": (grouped, {"a/kernel": np.asarray}),
}


@pytest.mark.parametrize("name", UNITS)
def test_filter_removes_the_units_of_least_norm(name):
    make, kernels = UNITS[name]
    model = zoo.randomized(make())

    def norms():
        views = (view(weight(model, end)) for end, view in kernels.items())
        return sum(np.linalg.norm(x.reshape(-1, 4), axis=0) for x in views)

    stays = best_half(norms())

    narrow = unitprune.remove_masked(prune(model, "filter", ["a.weight"]))

    x, _ = zoo.batch(model)
    np.testing.assert_array_equal(norms() > 0, stays)
    assert narrow.count_params() < model.count_params()
    np.testing.assert_allclose(zoo.predict(narrow, x), zoo.predict(model, x), atol=1e-5)


def test_structured_pruning_takes_recurrent_layers_by_default():
    model = recurring(layers.LSTM(10, name="a"))
    modifier = gm(recipes.StructuredPruningModifier, final_sparsity=0.6)

    assert (
        unitprune.remove_masked(manager(modifier).apply(model)).get_layer("a").units
        == 4
    )


def test_each_group_of_a_sliced_layer_loses_its_share():
    narrow = unitprune.remove_masked(prune(zoo.MODELS["sliced"](), "filter"))

    assert [narrow.get_layer(name).units for name in "abcde"] == [6, 5, 2, 2, 4]


class Own(layers.Layer):
    """Has a kernel [outputs, inputs], and a layer in a `call` that cannot be traced."""

    def build(self, shape):
        self.kernel = self.add_weight((8, shape[-1]), name="kernel")
        self.inner = layers.Dense(4, name="inner")
        self.inner.build((None, 8))

    def call(self, x):
        return self.inner(x.numpy() @ self.kernel.numpy().T)

    def compute_output_spec(self, x):
        return keras.KerasTensor((None, 4))


class Turned(layers.Layer):
    def build(self, shape):
        self.kernel = self.add_weight((6, shape[-1]), name="kernel")

    def call(self, x):
        return keras.ops.matmul(x, keras.ops.transpose(self.kernel))


@unitprune.rule(Turned)
def turned(layer, flow):
    flow.weight(layer.kernel, (flow.produce(), flow.consume()))


def test_a_users_rule_gives_the_axes():
    model = prune(zoo.chain((8,), Turned()), "2:4")

    assert ((weight(model, "kernel").reshape(6, 2, 4) != 0).sum(axis=2) == 2).all()


def test_unknown_axes_are_refused_only_where_they_are_needed():
    own = Own(name="own")
    own.build((None, 4))
    model = zoo.chain((4,), own)

    with pytest.raises(ValueError, match=r"own/kernel, and no rule declares .* Own"):
        prune(model, "2:4")
    prune(model, "2:4", ["own.inner.weight"])
    prune(model, "unstructured", ["own.weight"])

    assert ((own.inner.kernel.numpy().reshape(2, 4, 4) != 0).sum(axis=1) == 2).all()
    assert (own.kernel.numpy() == 0).sum() == 16


def test_lora_is_refused_and_merging_it_is_the_way_out(tmp_path):
    model, merged = (
        zoo.chain((8,), layers.Dense(4, name="a"), layers.Dense(2)) for _ in range(2)
    )
    model.get_layer("a").enable_lora(2, b_initializer="ones")
    kernel = np.array(model.get_layer("a").kernel)

    for mask_type in ("unstructured", "2:4", "filter"):
        with pytest.raises(ValueError, match="a/kernel is in a layer with LoRA"):
            prune(model, mask_type)
    with pytest.raises(ValueError, match="LoRA"):
        recipes.SparsityCallback(recipes.Static(0.5)).setup(model)
    model.save_weights(tmp_path / "m.weights.h5")
    merged.load_weights(tmp_path / "m.weights.h5")

    found = weight(prune(merged, "unstructured"), "a/kernel")
    np.testing.assert_allclose(found, kernel * best_half(np.abs(kernel)), atol=1e-6)


def test_a_stored_mask_of_other_blocks_is_refused():
    model = heads()
    model.compile("sgd", "mse")
    modifier = gm(mask_type="2:4", init_sparsity=0.5, final_sparsity=0.5)
    callback = manager(modifier).callback(steps_per_epoch=1)
    callback.setup(model)
    callback.on_train_batch_begin(0)
    state = callback.state_dict()
    callback.load_state_dict(state)
    state["sparsity"]["0/gone_0"] = ~state["sparsity"]["0/gone_0"]

    with pytest.raises(ValueError, match="query/kernel does not fit its weights"):
        callback.load_state_dict(state)
