import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import unitprune
from tests import zoo
from tests.graph.test_model_cases import zero
from unitprune import backend
from unitprune.graph.tracing import tracer

X = np.random.default_rng(0).normal(size=(300, 4)).astype("float32")
NOISES = {
    "own generator": lambda shape, seeds: keras.random.normal(shape, seed=seeds),
    "global generator": lambda shape, seeds: keras.random.normal(shape),
    "tensorflow": lambda shape, seeds: tf.random.normal(shape=shape),
    "numpy": lambda shape, seeds: tf.numpy_function(
        lambda shape: np.random.default_rng().normal(size=shape).astype("f"),
        [shape],
        "float32",
    ),
}


class Sampling(keras.Layer):
    def __init__(self, noise, **options):
        super().__init__(**options)
        self.noise, self.seeds = noise, keras.random.SeedGenerator()

    def call(self, mean):
        self.add_loss(ops.mean(ops.square(mean)))
        return mean + NOISES[self.noise](ops.shape(mean), self.seeds)

    def compute_output_shape(self, shape):
        return shape


def vae(noise):
    """Each hidden layer has every unit twice."""
    rng = np.random.default_rng(0)
    return zoo.chain(
        (4,),
        zoo.dense(np.tile(rng.normal(size=(4, 4)), 2), activation="tanh", name="up"),
        layers.Dense(2),
        Sampling(noise, name="sampling"),
        zoo.dense(np.tile(rng.normal(size=(2, 4)), 2), activation="tanh"),
        layers.Dense(4),
    )


@pytest.mark.parametrize("noise", list(NOISES)[:3])
def test_both_models_get_the_same_noise_so_that_the_refit_is_exact(noise):
    model = vae(noise)

    small = unitprune.prune(model, X, keep_units=0.5, round_to=1).model

    full, narrow = (
        tracer.trace(each).predict([X])[0].numpy() for each in (model, small)
    )
    assert np.std(narrow - full) < 0.02 * full.std()
    assert not np.allclose(small(X), small(X), atol=0.1)
    assert len(small.losses) == 1


@pytest.mark.parametrize("noise", list(NOISES)[:3])
def test_a_run_is_repeatable_and_leaves_no_trace(noise):
    model = zoo.chain((4,), Sampling(noise))
    network, seeds = tracer.trace(model), model.layers[0].seeds.state.numpy()
    compiled = backend.compiled(network.predict)

    runs = [run([X])[0] for run in (network.predict, compiled) for _ in range(2)]

    np.testing.assert_allclose(runs, [runs[0]] * 4, atol=1e-5)
    assert np.std(runs[0] - X) == pytest.approx(1, abs=0.1)
    np.testing.assert_array_equal(model.layers[0].seeds.state.numpy(), seeds)
    assert model.losses == []
    assert not np.allclose(model(X), model(X), atol=0.1)


def test_noise_that_cannot_be_fixed_does_not_fail_the_check():
    model = vae("numpy")

    small = unitprune.remove_units(model, {"up": [0, 1]})

    kernel = model.layers[1].kernel.numpy()
    np.testing.assert_array_equal(small.layers[1].kernel.numpy(), kernel[2:])


class Subclassed(keras.Model):
    def __init__(self, sample):
        super().__init__(name="vae")
        self.encoder = zoo.chain((4,), layers.Dense(6, name="up"), layers.Dense(2))
        self.sample, self.decoder = sample, layers.Dense(4)
        self(X)

    def call(self, x):
        return self.decoder(self.sample(self.encoder(x)))


@pytest.mark.parametrize("noise", list(NOISES)[:3])
def test_a_subclass_with_a_sampling_layer_is_opened(noise):
    model = Subclassed(Sampling(noise))

    small = unitprune.remove_units(model, {"up": [0, 1]})

    zero(model.encoder.layers[1].kernel, 0, [0, 1])
    full, narrow = (tracer.trace(each).predict([X])[0] for each in (model, small))
    np.testing.assert_allclose(narrow, full, atol=1e-5)


def test_a_subclass_that_samples_in_its_own_call_is_told_the_way_out():
    model = Subclassed(lambda x: x + keras.random.normal(ops.shape(x)))

    with pytest.raises(ValueError, match=r"draws random numbers.*a layer of its own"):
        unitprune.analyze(model)


def test_a_trainer_without_a_call_names_the_models_inside_it():
    trainer = keras.Model(name="vae")
    trainer.encoder = keras.Sequential([layers.Dense(2)], name="encoder")

    with pytest.raises(ValueError, match=r"has no `call`.*inside it: .?encoder"):
        unitprune.analyze(trainer)


def test_prune_leaves_the_seeds_of_the_users_model():
    model = vae("own generator")
    state = model.get_layer("sampling").seeds.state
    before = state.numpy()

    unitprune.prune(model, X, keep_units=0.5)

    np.testing.assert_array_equal(state.numpy(), before)
