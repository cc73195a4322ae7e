"""Kinds of model that break pruning tools, each against a hand-made reference."""

import inspect
import sys

import keras
import numpy as np
import pytest
from keras import layers

import unitprune
from tests import zoo
from unitprune.graph.groups.rules import registry
from unitprune.graph.surgery.verify import ShrinkError


def groups(model, data=None):
    return {group.name: group for group in unitprune.analyze(model, data).groups}


def zero(variable, axis, indices):
    value = variable.numpy()
    value[(slice(None),) * (axis % value.ndim) + (list(indices),)] = 0
    variable.assign(value)


def assert_same(small, model, x=None):
    x = zoo.batch(model)[0] if x is None else x
    np.testing.assert_allclose(zoo.predict(small, x), zoo.predict(model, x), 1e-4, 1e-5)
    assert small.count_params() < model.count_params()


def test_every_stock_layer_has_a_rule_or_a_reason():
    classes = {
        x
        for x in vars(layers).values()
        if inspect.isclass(x) and issubclass(x, keras.Layer)
    }
    in_pieces = {layers.SeparableConv1D, layers.SeparableConv2D, layers.TimeDistributed}

    assert classes - registry._RULES.keys() - in_pieces == {layers.InputLayer}


def test_offsets_through_two_concatenations():
    model = zoo.MODELS["concatenated"]()

    small = unitprune.remove_units(model, {"a": [1], "b": [0, 5], "c": [3]})

    zero(model.get_layer("c").kernel, -2, [1, 4, 9, 11])
    zero(model.get_layer("d").kernel, -2, [3, 6, 11, 13, 19])
    assert_same(small, model)


def test_splits_and_slices_are_rewritten():
    model = zoo.MODELS["sliced"]()

    small = unitprune.remove_units(model, {"a": [7], "b": [0, 9], "e": [2, 5]})

    widths = {name: group.width for name, group in groups(model).items()}
    assert widths == {"a": 6, "b#1": 4, "b#2": 6, "c": 4, "d": 4, "out": 3}
    for name, rows in {"b": [1], "c": [0], "d": [5], "out": [2, 5]}.items():
        zero(model.get_layer(name).kernel, 0, rows)
    assert_same(small, model)
    with pytest.raises(ValueError, match="at least one must stay"):
        unitprune.remove_units(model, {"b": range(4)})


def test_depth_to_space_and_reshape_targets():
    model = zoo.MODELS["reshaped"]()

    small = unitprune.remove_units(model, {"a": [6], "b": [14], "c": [0]})

    assert (small.get_layer("a").units, small.get_layer("b").filters) == (16, 12)
    zero(model.get_layer("b").kernel, -2, [1])
    zero(model.get_layer("c").kernel, -2, [2])
    zero(model.get_layer("out").kernel, 0, range(4))
    assert_same(small, model)


def test_groups_stay_equal_whichever_filters_are_weakest():
    model = zoo.MODELS["grouped"]()

    small = unitprune.remove_units(model, {"a": [5], "b": [0, 1]})

    found = [
        (small.get_layer(x).filters, small.get_layer(x).groups)
        for x in ("a", "b", "each")
    ]
    assert found == [(6, 1), (8, 2), (8, 8)]
    zero(model.get_layer("b").kernel, -2, [1])
    zero(model.get_layer("out").kernel, 0, [0, 1, 6, 7])
    assert_same(small, model)


def test_depthwise_separable_and_squeeze_and_excitation():
    model = zoo.MODELS["inverted_residual"]()

    small = unitprune.remove_units(model, {"b": [2], "a": [0], "d": [4]})

    for name, rows in {"squeeze": [4, 5], "c": [4, 5], "b": [0], "out": [4]}.items():
        zero(model.get_layer(name).kernel, -2, rows)
    zero(model.get_layer("d").pointwise_kernel, -2, [0])
    assert_same(small, model)
    assert small.get_layer("excite").filters == 10


def test_a_unet_keeps_every_setting_but_the_width():
    model = zoo.MODELS["unet"]()

    small = unitprune.remove_units(model, {"a": [3], "b": [0], "c": [1]})

    old, new = (m.get_layer("c").get_config() for m in (model, small))
    assert {**old, "filters": 4} == new
    zero(model.get_layer("b").kernel, -2, [3])
    zero(model.get_layer("c").kernel, -1, [0])
    zero(model.get_layer("d").kernel, -2, [1, 8])
    assert_same(small, model)


def test_an_output_behind_a_softmax_and_a_reshape_keeps_its_shape():
    parts = (
        zoo.conv(8, "a"),
        zoo.conv(3, "last", 1),
        layers.Softmax(),
        layers.Reshape((-1, 3)),
    )
    model = zoo.chain((4, 4, 2), *parts)

    result = unitprune.prune(model, zoo.batch(model, 60)[0], keep_macs=0.5)

    assert result.model.output_shape == (None, 16, 3)
    assert groups(model)["last"].locked == "they are a model output"


def test_whole_heads_go():
    model = zoo.MODELS["attention"]()

    small = unitprune.remove_units(model, {"b": [0, 2], "c": [3]})

    b, c = small.get_layer("b"), small.get_layer("c")
    assert (b.num_heads, b.key_dim, c.num_query_heads, c.num_key_value_heads) == (
        2,
        3,
        6,
        3,
    )
    zero(model.get_layer("b").weights[-2], 0, [0, 2])
    zero(model.get_layer("c").weights[-2], 0, [2, 3])
    assert_same(small, model)


def test_attention_by_hand_never_loses_part_of_a_head():
    model = zoo.MODELS["attention_by_hand"]()

    small = unitprune.remove_units(model, {"k": [2]})

    assert [small.get_layer(name).units for name in "qkv"] == [6, 6, 6]
    zero(model.get_layer("a").kernel, 0, [1])
    assert_same(small, model)


def test_every_gate_loses_the_same_units_and_masks_hold():
    model = zoo.MODELS["recurrent"]()
    x = zoo.batch(model)[0] * (np.arange(5) < np.arange(12)[:, None] % 5 + 1)[..., None]

    small = unitprune.remove_units(
        model, {"a": [0], "b": [5], "c": [2, 3], "d": [1], "e": [3]}
    )

    both, gru, rnn = (model.get_layer(name) for name in "bce")
    for cell in (both.forward_layer.cell, both.backward_layer.cell):
        zero(cell.kernel, 0, [0])
        zero(cell.recurrent_kernel, 0, [1])
    for variable, rows in (
        (gru.cell.kernel, [1, 5]),
        (gru.cell.recurrent_kernel, [2, 3]),
        (model.get_layer("d").kernel, [2, 3]),
        (rnn.cell.kernel, [1]),
        (rnn.cell.recurrent_kernel, [3]),
        (model.get_layer("out").kernel, [3]),
    ):
        zero(variable, 0, rows)
    assert_same(small, model, x)


def test_an_encoder_hands_its_states_to_a_decoder():
    inputs = keras.Input((4, 2))
    _, *states = layers.LSTM(5, return_state=True, name="encoder")(inputs)
    model = zoo.head(
        inputs, layers.LSTM(5, name="decoder")(inputs, initial_state=states)
    )

    small = unitprune.remove_units(model, {"decoder": [1]})

    for name in ("encoder", "decoder"):
        zero(model.get_layer(name).cell.recurrent_kernel, 0, [1])
    zero(model.get_layer("out").kernel, 0, [1])
    assert_same(small, model)


@pytest.mark.parametrize(
    ("make", "kept"),
    [
        (layers.LayerNormalization, [0, 2, 3, 4, 5, 6, 7]),
        (layers.RMSNormalization, [0, 2, 3, 4, 5, 6, 7]),
        (layers.UnitNormalization, [0, 2, 3, 4, 5, 6, 7]),
        (lambda: layers.GroupNormalization(2), [0, 2, 3, 4, 6, 7]),
    ],
)
def test_norms_that_mix_are_inexact_and_run_on_the_kept_units(make, kept):
    def build(width):
        return zoo.chain((3, 4), layers.Dense(width, name="a"), make(), layers.Dense(2))

    model, expected = zoo.randomized(build(8)), build(len(kept))

    small = unitprune.remove_units(model, {"a": [1]})

    cut = [
        w.take(kept, w.shape.index(8)) if 8 in w.shape else w
        for w in model.get_weights()
    ]
    expected.set_weights(cut)
    x = zoo.batch(model)[0]
    np.testing.assert_allclose(
        zoo.predict(small, x), zoo.predict(expected, x), atol=1e-5
    )
    assert "mixes the units" in groups(model)["a"].inexact


def test_inexact_groups_stay_when_they_are_forbidden():
    model = zoo.chain(
        (4,), layers.Dense(16), layers.LayerNormalization(), layers.Dense(3)
    )
    x = zoo.batch(model, 200)[0]

    with pytest.raises(ValueError, match="cannot be reached"):
        unitprune.prune(model, x, keep_macs=0.5, edits="width", allow_inexact=False)
    assert (
        unitprune.prune(model, x, keep_macs=0.5, edits="width", allow_inexact=True)
        .model.layers[0]
        .units
        == 8
    )


def test_embeddings_and_padded_steps_stay_out_of_the_statistics():
    rest = layers.Dense(6, "tanh", name="a"), layers.LSTM(6, name="b"), layers.Dense(3)
    model = zoo.randomized(
        zoo.chain((None,), layers.Embedding(9, 6, mask_zero=True), *rest)
    )
    tokens = np.random.default_rng(0).integers(1, 9, (80, 4))
    found = []

    for x in (tokens, np.pad(tokens, ((0, 0), (0, 9)))):
        _, means, _ = unitprune.pruner.get_pruning_measurements(
            model, (x, tokens[:, 0] % 3), "all"
        )
        result = unitprune.prune(
            model,
            x,
            keep_units=0.5,
            allocation="uniform",
            scorer="norm",
            check_scaling=False,
        )
        found.append([*means.values(), zoo.predict(result.model, tokens)])

    for plain, padded in zip(*found, strict=True):
        np.testing.assert_allclose(plain, padded, atol=1e-4)


@pytest.mark.parametrize(
    "reader",
    [
        lambda x: layers.LSTM(3, use_bias=False, return_sequences=True)(x),
        lambda x: layers.GRU(3, use_bias=False, return_sequences=True)(x),
        lambda x: layers.MultiHeadAttention(2, 2, 3, use_bias=False, output_shape=3)(
            x, x
        ),
        lambda x: layers.SeparableConv1D(3, 1, use_bias=False)(x),
        lambda x: layers.EinsumDense("abc,cd->abd", (4, 3))(x),
    ],
)
def test_any_consumer_can_gain_a_bias_that_takes_a_constant_unit(reader):
    inputs = keras.Input((4, 2))
    first = zoo.dense([[1, 0, 1], [2, 0, -1]], [0, 3, 0], "a")
    model = keras.Model(inputs, reader(first(inputs)))
    x, copy = zoo.batch(model)[0], unitprune.add_biases(model)
    pruner = unitprune.UnitPruner(copy, x, "norm", is_bp=True)

    pruner.prune_layer("a", pruning_count=1)

    np.testing.assert_allclose(
        zoo.predict(pruner.shrink(), x), zoo.predict(model, x), atol=1e-5
    )
    assert pruner.plan.keep == {"a": (0, 2)}


class ChannelScale(layers.Layer):
    def build(self, shape):
        self.scale = self.add_weight((shape[-1],), "random_normal", name="scale")

    def call(self, x):
        return x * self.scale


def scaled():
    first = layers.Dense(4, name="a"), ChannelScale()
    return zoo.chain((3,), *first, layers.Dense(4, name="b"), layers.Dense(2))


def test_an_unknown_layer_is_locked_until_it_has_a_rule(monkeypatch):
    monkeypatch.setattr(registry, "_RULES", dict(registry._RULES))
    model = scaled()
    assert "has no pruning rule" in groups(model)["a"].locked
    assert groups(model)["b"].maskable

    @unitprune.rule(ChannelScale)
    def channel_scale(layer, flow):
        flow.weight(layer.scale, axes=(flow.through(axis=-1),))

    small = unitprune.remove_units(model, {"a": [2]})

    zero(model.get_layer("b").kernel, 0, [2])
    assert_same(small, model)


def test_a_rule_with_the_wrong_order_or_no_weight_is_caught(monkeypatch):
    monkeypatch.setattr(registry, "_RULES", dict(registry._RULES))

    unitprune.rule(ChannelScale)(
        lambda x, flow: flow.weight(x.scale, (flow.through()[::-1],))
    )
    with pytest.raises(
        ShrinkError, match="differs from the original at layer 'channel_scale"
    ):
        unitprune.remove_units(scaled(), {"a": [0]})
    unitprune.rule(ChannelScale)(lambda x, flow: flow.through())
    with pytest.raises(ValueError, match="must declare every weight"):
        unitprune.remove_units(scaled(), {"a": [0]})


def test_tied_variables_stay_tied():
    class Transposed(layers.Layer):
        def __init__(self, tied, **options):
            super().__init__(**options)
            self.tied = tied

        def call(self, x):
            return keras.ops.matmul(x, keras.ops.transpose(self.tied.kernel))

    inputs, first = keras.Input((3,)), layers.Dense(4, name="a")
    x = layers.Dense(4, name="c")(layers.Dense(5, name="b")(first(inputs)))
    model = keras.Model(inputs, Transposed(first, name="back")(x))

    small = unitprune.remove_units(model, {"b": [0]})

    assert (
        small.get_layer("back").tied.kernel
        is small.get_layer("a").kernel
        is not first.kernel
    )
    assert groups(model)["a"].locked
    zero(model.get_layer("c").kernel, 0, [0])
    assert_same(small, model)


def test_a_subclass_with_only_settings_is_a_stock_layer():
    class Hidden(layers.Dense):
        def __init__(self, name):
            super().__init__(5, "tanh", name=name)

    model = zoo.chain((3,), Hidden("a"), layers.Dense(2, name="out"))

    small = unitprune.remove_units(model, {"a": [0]})

    zero(model.get_layer("out").kernel, 0, [0])
    assert_same(small, model)


def test_a_quantised_model_and_a_keras_2_one_are_refused():
    model = zoo.mlp()
    model.quantize("int8")
    old = type("Sequential", (), {"__module__": "tf_keras.src.engine"})

    with pytest.raises(ValueError, match="'a' is quantised"):
        unitprune.remove_units(model, {"a": [0]})
    with pytest.raises(ValueError, match="which is Keras 2"):
        unitprune.analyze(old())


def test_a_long_chain_needs_no_deeper_recursion_than_keras():
    limit = sys.getrecursionlimit()
    x = inputs = keras.Input((2,))
    stream = layers.Dense(3, name="a")(x)
    for _ in range(400):
        stream = stream + keras.ops.tanh(stream)

    small = unitprune.remove_units(zoo.head(inputs, stream), {"a": [0]})

    assert (small.get_layer("out").kernel.shape, sys.getrecursionlimit()) == (
        (2, 3),
        limit,
    )
