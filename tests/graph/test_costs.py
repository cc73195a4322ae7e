import keras
import numpy as np
import pytest
from keras import layers

import unitprune
from tests import zoo
from unitprune.graph import costs, groups, shrink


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


def test_layers_of_unknown_cost_are_named():
    analysis = unitprune.analyze(
        zoo.chain((5, 3), layers.RNN(layers.LSTMCell(4), name="memory"))
    )

    assert analysis.uncounted == ("memory",)
    assert "The MACs leave out: memory." in str(analysis)


@pytest.mark.parametrize("name", zoo.MODELS)
def test_predicted_costs_equal_a_recount(name):
    structure, _ = groups.open_model(zoo.MODELS[name](), None)
    keep = structure.keep_all()
    keep[[group.start + 1 for group in structure.groups if group.maskable]] = False

    narrow = unitprune.analyze(shrink.shrink(structure, keep).model)

    assert costs.macs(structure, keep) == narrow.macs
    assert costs.params(structure, keep) == narrow.params
    assert narrow.params < structure.network.model.count_params()
