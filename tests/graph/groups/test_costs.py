import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import unitprune
from tests import cost_cases, zoo
from unitprune.graph.groups import costs, discovery
from unitprune.graph.surgery import shrink
from unitprune.graph.surgery.edits import Edits


def test_macs_and_params_by_hand():
    model = zoo.convnet()

    analysis = unitprune.analyze(model)

    assert analysis.macs == 8 * 7 * 18 * 6 + 3 * 2 * 24 * 5 + 30 * 7 + 7 * 3
    assert analysis.params == model.count_params()
    assert f"{analysis.macs:,} MACs" in str(analysis)
    assert "out is locked: they are a model output." in str(analysis)


def test_macs_follow_the_size_of_the_data_and_not_the_batch():
    open_size = zoo.chain((None, None, 3), zoo.conv(4))
    fixed_batch = keras.Sequential([keras.Input((5, 7, 3), batch_size=8), zoo.conv(4)])

    assert unitprune.analyze(open_size, np.zeros((2, 5, 7, 3))).macs == 35 * 27 * 4
    assert unitprune.analyze(fixed_batch).macs == 35 * 27 * 4


@pytest.mark.parametrize(
    ("layer", "macs"),
    [
        (lambda: layers.DepthwiseConv2D(3, depth_multiplier=2), 16 * 9 * 8),
        (lambda: layers.SeparableConv2D(5, 3), 16 * (9 * 4 + 4 * 5)),
        (lambda: layers.Conv2D(6, 3, groups=2), 16 * 9 * 2 * 6),
        (lambda: layers.Conv2DTranspose(5, 3, strides=2), 36 * 9 * 4 * 5),
    ],
)
def test_other_convolutions_are_counted(layer, macs):
    assert unitprune.analyze(zoo.chain((6, 6, 4), layer())).macs == macs


@pytest.mark.parametrize(
    ("layer", "macs"),
    [
        (lambda x: layers.LSTM(4)(x), 5 * (3 + 4) * 16),
        (lambda x: layers.TimeDistributed(layers.Dense(2))(x), 5 * 3 * 2),
        (lambda x: layers.MultiHeadAttention(2, 4)(x, x), 4 * 5 * 3 * 8 + 2 * 25 * 8),
    ],
)
def test_sequence_layers_are_counted(layer, macs):
    inputs = layers.Input((5, 3))

    assert unitprune.analyze(keras.Model(inputs, layer(inputs))).macs == macs


@pytest.mark.parametrize(("name", "closed"), cost_cases.every_case())
def test_every_product_is_counted_alone_and_in_a_closed_layer(name, closed):
    assert cost_cases.counted(name, closed) == cost_cases.CASES[name].macs


def test_the_cases_have_every_layer_with_a_kernel():
    kinds = {x for x in vars(layers).values() if isinstance(x, type)}
    with_kernel = {
        kind
        for kind in kinds
        if "kernel_initializer" in inspect.signature(kind.__init__).parameters
        or "depthwise_initializer" in inspect.signature(kind.__init__).parameters
    }

    covered = {getattr(layers, x.split("-")[0], None) for x in cost_cases.LAYERS}

    assert len(with_kernel) > 20
    assert with_kernel <= covered


class Transformer(layers.Layer):
    """A tutorial's block. Its graph would drop the mask that it passes on."""

    def __init__(self, **options):
        super().__init__(**options)
        self.supports_masking = True
        self.attention = layers.MultiHeadAttention(2, 8)
        self.mlp = keras.Sequential([layers.Dense(32, "relu"), layers.Dense(16)])

    def call(self, x, mask=None):
        allowed = keras.ops.cast(mask[:, None, :], "int32")
        x = x + self.attention(x, x, attention_mask=allowed)
        return x + self.mlp(x)

    def compute_output_shape(self, shape):
        return shape

    def build(self, shape):
        self.attention.build(shape, shape)
        self.mlp.build(shape)


def with_head(*front):
    head = layers.Dense(8, "relu", name="hidden"), layers.Dense(2, name="out")
    return keras.Sequential([*front, *head])


def test_a_transformer_block_that_stays_whole_counts_and_is_named_in_the_refusal():
    model = with_head(
        keras.Input((12,), dtype="int32"),
        layers.Embedding(20, 16, mask_zero=True, name="words"),
        Transformer(name="block"),
        layers.GlobalAveragePooling1D(),
    )
    x = np.random.default_rng(0).integers(1, 20, (40, 12)) * (np.arange(12) < 9)
    block = 12 * 4 * 16 * 16 + 2 * 12 * 12 * 16 + 12 * 2 * 16 * 32
    whole = block + 16 * 8 + 8 * 2

    analysis = unitprune.analyze(model, x)

    (layer,) = analysis.whole_layers
    assert (analysis.macs, layer.macs, layer.name) == (whole, block, "block")
    # Which it is depends on the version of Keras.
    assert layer.reason.startswith(("has a `call` that cannot", "computes something"))
    assert f"'block' (Transformer) stays whole: it {layer.reason}." in str(analysis)
    row = ["block", "Transformer", f"{block:,}", f"{model.layers[1].count_params():,}"]
    assert row in [line.split() for line in str(analysis).splitlines()]
    assert layer.reason in analysis.groups[0].locked
    with pytest.raises(ValueError, match="cannot be reached") as refusal:
        unitprune.prune(model, x, keep_macs=0.6)
    assert "the least is 0.9958," in str(refusal.value)  # (block + 18) / whole.
    assert f"{layer} It has {block / whole:.1%} of the MACs." in str(refusal.value)


def test_a_budget_is_a_share_of_a_layer_with_a_loop_too():
    model = with_head(keras.Input((27, 6)), layers.RNN(layers.LSTMCell(2), name="a"))
    x = zoo.batch(model, 60)[0]
    recurrent = 27 * (6 + 2) * 4 * 2

    result = unitprune.prune(model, x, keep_macs=0.99, check_scaling=False)

    # 1% of 1,760 is 18, and a hidden unit takes 2 + 2.
    assert result.model.get_layer("hidden").units == 3
    assert result.report.before.macs == recurrent + 8 * 4
    assert result.report.after.macs == recurrent + 3 * 4
    with pytest.raises(ValueError, match=r"'a' \(RNN\).* 98.2% of the MACs"):
        unitprune.prune(model, x, keep_macs=0.56)


class AttentionInTensorFlow(layers.Layer):
    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], 12))

    def call(self, x):
        q, k, v = tf.split(tf.tensordot(x, self.kernel, 1), 3, axis=-1)
        self.scores = tf.nn.softmax(tf.matmul(q, k, transpose_b=True))
        return tf.einsum("...ij,...jk->...ik", self.scores, v)


def test_attention_in_tensorflow_ops_counts_and_the_layer_is_left_as_it_was():
    layer = AttentionInTensorFlow()
    model = with_head(keras.Input((5, 3)), layer, layers.Flatten())
    structure, _ = discovery.open_model(model, None)
    scores = layer.scores

    macs = costs.macs(structure, structure.keep_all())

    assert macs == 5 * 3 * 12 + 2 * 25 * 4 + 20 * 8 + 8 * 2
    assert layer.scores is scores


def test_a_saved_model_with_a_loop_and_an_open_batch_counts(tmp_path):
    inner = zoo.chain((None, 3), layers.GRU(4), layers.Dense(2))
    inner.export(tmp_path / "saved", verbose=False)
    model = zoo.chain((5, 3), layers.TFSMLayer(tmp_path / "saved"))

    assert unitprune.analyze(model).macs == 5 * 7 * 12 + 4 * 2


def test_sizes_that_depend_on_values_count_as_they_run():
    def first_rows(x):
        rows = tf.boolean_mask(x, tf.cumsum(tf.ones_like(x[..., 0]), 1) < 3)
        return x + tf.reduce_sum(tf.matmul(rows, tf.ones((3, 7))))

    assert unitprune.analyze(zoo.chain((5, 3), layers.Lambda(first_rows))).macs == 42


@pytest.mark.parametrize("declared", [(None, 5, 6), (1, None, 6)])
def test_sizes_that_a_layer_leaves_open_are_measured(declared):
    class Repeat(layers.Layer):
        def call(self, x):
            return keras.ops.tile(x[:, None], (1, 5, 2))

        def compute_output_shape(self, shape):
            return (declared[0] and shape[0], *declared[1:])

    model = with_head(keras.Input((3,)), Repeat())

    result = unitprune.prune(
        model, zoo.batch(model, 60)[0], keep_macs=0.5, check_scaling=False
    )

    assert result.report.before.macs == 5 * 8 * (6 + 2)
    assert result.report.after.macs == 5 * 4 * (6 + 2)


def test_an_activation_with_weights_counts():
    model = zoo.chain(
        (3,), layers.Dense(4, activation=zoo.chain((4,), layers.Dense(4)))
    )

    assert unitprune.analyze(model).macs == 3 * 4 + 4 * 4


def test_what_a_users_rule_leaves_out_still_counts():
    class Gram(layers.Layer):
        def call(self, x):
            return x * keras.ops.mean(keras.ops.einsum("bic,bjc->bij", x, x))

    unitprune.rule(Gram)(lambda layer, flow: flow.carry())

    assert unitprune.analyze(zoo.chain((5, 3), Gram())).macs == 5 * 5 * 3


def test_code_outside_the_graph_is_named_as_uncounted():
    def outside(x):
        return tf.ensure_shape(tf.numpy_function(np.tanh, [x], x.dtype), x.shape)

    model = zoo.chain((3,), layers.Lambda(outside, name="numpy"), layers.Dense(2))

    analysis = unitprune.analyze(model)

    assert (analysis.macs, analysis.uncounted) == (6, ("numpy",))
    assert "The MACs leave out: numpy." in str(analysis)


def test_tied_weights_count_once_as_parameters_and_at_each_use_as_macs():
    inputs, words = keras.Input((5,), dtype="int32"), layers.ReversibleEmbedding(9, 4)
    twice = layers.Dense(4, name="twice")
    x = layers.Dense(4)(layers.Dense(6, "tanh", name="a")(twice(twice(words(inputs)))))
    model = keras.Model(inputs, words(x, reverse=True))

    full = unitprune.analyze(model)
    narrow = unitprune.analyze(unitprune.remove_units(model, {"a": [0]}))

    assert (full.params, full.macs) == (36 + 20 + 30 + 28, 5 * (32 + 24 + 24 + 36))
    assert (narrow.params, narrow.macs) == (full.params - 9, full.macs - 5 * 8)
    assert [(x.macs, x.params) for x in full.whole_layers] == [(5 * 36, 36)]


@pytest.mark.parametrize("name", zoo.MODELS)
def test_predicted_costs_equal_a_recount(name):
    structure, _ = discovery.open_model(zoo.MODELS[name](), None)
    keep = structure.keep_all()
    keep[[group.start + 1 for group in structure.groups if group.maskable]] = False

    narrow = unitprune.analyze(shrink.shrink(structure, Edits(keep)).model)

    assert costs.macs(structure, keep) == narrow.macs
    assert costs.params(structure, keep) == narrow.params
    assert narrow.params < structure.network.model.count_params()
