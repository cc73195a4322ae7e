import keras
import numpy as np
import pytest
from keras import layers

import unitprune
from tests import zoo
from tests.graph.test_model_cases import assert_same, groups, zero
from unitprune.graph.groups import discovery


@pytest.mark.parametrize("rank", [2, 3])
def test_a_conv_lstm_loses_a_filter_in_every_gate(rank):
    kind = getattr(layers, f"ConvLSTM{rank}D")
    first = kind(3, 2, return_sequences=True, name="a")
    model = zoo.chain((2, *[3] * rank, 1), first, kind(2, 1, name="b"))

    small = unitprune.remove_units(model, {"a": [1]})

    positions = 2 * 2**rank
    macs = positions * (2**rank * (1 + 2) * 4 * 2 + (2 + 2) * 4 * 2)
    assert unitprune.analyze(small).macs == macs
    zero(first.cell.recurrent_kernel, -2, [1])
    zero(model.get_layer("b").cell.kernel, -2, [1])
    assert_same(small, model)


def test_a_conv_lstm_may_run_both_ways_and_hand_on_its_states():
    inputs = keras.Input((2, 4, 1))
    both = layers.Bidirectional(layers.ConvLSTM1D(3, 2, return_state=True), name="a")
    _, *states = both(inputs)
    decoder = layers.ConvLSTM1D(6, 2, name="b")
    joined = [layers.Concatenate()(states[i::2]) for i in (0, 1)]
    model = zoo.head(inputs, decoder(inputs, initial_state=joined))

    small = unitprune.remove_units(model, {"a": [1]})

    for layer in (both.forward_layer, both.backward_layer):
        zero(layer.cell.recurrent_kernel, -2, [1])
    zero(decoder.cell.recurrent_kernel, -2, [1, 4])
    zero(model.get_layer("out").kernel, 0, [1, 4])
    assert_same(small, model)


def test_a_decoder_is_measured_from_the_state_that_it_is_given():
    model = zoo.encoder_decoder()
    structure, _ = discovery.open_model(model, None)
    network, x = structure.network, zoo.batch(model)[0]

    (found,) = network.run(network.feed([x]), network.find("decoder").hidden_states)

    first = model.get_layer("encoder")(x[:, :2])[1]
    second = model.get_layer("decoder")(x[:, 2:3], initial_state=first)
    np.testing.assert_allclose(found, np.stack([first, second], axis=1), atol=1e-6)


def test_a_state_that_the_caller_passes_in_keeps_its_width():
    inputs = keras.Input((4, 2)), keras.Input((5,))
    model = zoo.head(
        inputs, layers.GRU(5, name="a")(inputs[0], initial_state=inputs[1])
    )

    assert "fixed width of a model input" in groups(model)["a"].locked
