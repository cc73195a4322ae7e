import keras
import numpy as np
import pytest
from keras import layers, ops

import unitprune
from tests import zoo
from tests.graph.test_model_cases import zero
from unitprune import backend
from unitprune.backend import sublayers
from unitprune.graph.groups import discovery
from unitprune.graph.tracing import tracer
from unitprune.inputs.examples import Examples
from unitprune.methods.evaluation import evaluator, metrics
from unitprune.methods.task.description import describe

X = np.random.default_rng(0).normal(size=(48, 3, 2)).astype("float32")


def stateful(batch_size, recurrent):
    model = keras.Sequential(
        [
            keras.Input((3, 2), batch_size=batch_size),
            layers.Dense(8, "tanh", name="before"),
            recurrent,
            layers.Dense(2),
        ]
    )
    model(X[:batch_size])  # Its states are no longer zero.
    return model


def states(model):
    return np.array([state.numpy() for state in sublayers.states(model)])


def in_turn(model, x):
    size = model.inputs[0].shape[0]
    return np.concatenate([model(x[i : i + size]) for i in range(0, len(x), size)])


@pytest.mark.parametrize(
    "batch_size, make",
    [
        (1, lambda: layers.GRU(4, stateful=True)),
        (4, lambda: layers.Bidirectional(layers.LSTM(4, stateful=True))),
    ],
)
def test_any_number_of_examples_runs_as_batches_in_turn(batch_size, make):
    model = stateful(batch_size, make())
    network, before = tracer.trace(model), states(model)

    found = network.predict([X[:7]]), backend.compiled(network.predict)([X[:7]])

    np.testing.assert_array_equal(states(model), before)
    expected = in_turn(model, X[:8])[:7]
    for (outputs,) in found:
        np.testing.assert_allclose(outputs, expected, atol=1e-5)


def test_a_cut_before_a_stateful_layer_goes_on_from_its_state():
    model = stateful(1, layers.GRU(4, stateful=True, name="gru"))

    small = unitprune.remove_units(model, {"before": [0, 5]}, data=X)

    zero(model.get_layer("gru").cell.kernel, 0, [0, 5])
    np.testing.assert_allclose(in_turn(small, X[:3]), in_turn(model, X[:3]), atol=1e-5)


def test_a_subclass_keeps_the_batch_size_of_its_states():
    class Forecaster(keras.Model):
        def __init__(self):
            super().__init__()
            self.before = layers.Dense(8, name="before")
            self.gru = layers.GRU(4, stateful=True)

        def call(self, x):
            return self.gru(self.before(x))

    model = Forecaster()
    model(X[:4])
    with pytest.raises(ValueError, match=r"`model.build\(batch_shape\)`"):
        unitprune.analyze(model)
    model.build((4, 3, 2))

    small = unitprune.remove_units(model, {"before": [0]})

    zero(model.gru.cell.kernel, 0, [0])
    assert small.inputs[0].shape == (4, 3, 2)
    np.testing.assert_allclose(small(X[4:8]), model(X[4:8]), atol=1e-5)


def test_shapes_that_hold_the_batch_size_get_whole_batches():
    inputs = keras.Input((3, 2), batch_size=6)
    x = ops.reshape(layers.Dense(4)(inputs), (6, 12))
    x = layers.Lambda(lambda x: x * np.arange(6, dtype="float32")[:, None])(x)
    model = zoo.head(inputs, x)
    network = tracer.trace(model)

    (outputs,) = network.predict([X[:8]])

    assert network.chunk_size() == 510
    np.testing.assert_allclose(outputs, in_turn(model, X[:12])[:8], atol=1e-5)


def test_a_tensor_with_no_batch_axis_is_not_cut_into_batches():
    inputs = keras.Input((3, 2), batch_size=1)
    positions = layers.Lambda(lambda x: ops.reshape(ops.arange(6.0), (3, 2)))(inputs)
    model = zoo.head(inputs, layers.Lambda(sum)([inputs, positions]))

    (outputs,) = tracer.trace(model).predict([X[:5]])

    np.testing.assert_allclose(outputs, in_turn(model, X[:5]), atol=1e-5)


def test_prune_refits_a_stateful_model_and_leaves_its_states():
    model = stateful(1, layers.GRU(4, stateful=True))
    kernel, before = model.get_layer("before").kernel, states(model)
    kernel.assign(np.tile(kernel.numpy()[:, :4], 2))

    result = unitprune.prune(model, X, keep_units=0.5, round_to=1)

    np.testing.assert_array_equal([states(model), states(result.model)], [before] * 2)
    assert result.report.batch_size == 1
    expected = in_turn(model, X[:12])
    assert np.std(in_turn(result.model, X[:12]) - expected) < 0.1 * expected.std()
    with pytest.raises(ValueError, match="takes only batches of 1"):
        unitprune.prune(model, X, keep_units=0.5, batch_size=32)


@pytest.mark.parametrize("depends_on_batches", [False, True])
def test_the_evaluator_carries_states_through_all_the_data(depends_on_batches):
    # It adds up its inputs, so it never forgets. The last chunk is a single batch.
    summing = layers.SimpleRNN(1, None, stateful=True, recurrent_initializer="ones")
    model = keras.Sequential([keras.Input((1, 1), batch_size=64), summing])
    model.compile(loss="mse")
    x = np.ones((512 + 64, 1, 1), "float32")
    examples = Examples(model, (x, np.zeros((len(x), 1))))
    structure, _ = discovery.open_model(model, examples)
    task = describe(structure, examples)
    loss = metrics.OutputLoss(task, 0)
    loss.depends_on_batches = depends_on_batches

    (found,) = evaluator.Evaluator(structure.network, task, [loss])(examples)

    sums = np.arange(1, 10) * summing.cell.kernel.numpy().item()
    assert found == pytest.approx(np.square(sums).mean(), 1e-5)
    assert not states(model).any()
