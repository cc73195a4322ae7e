import keras
import numpy as np

from tests import zoo
from unitprune import recipes

STEPS = 6
_RNG = np.random.default_rng(0)
X, Y = (
    _RNG.normal(size=(4 * STEPS, 8)).astype("float32"),
    _RNG.integers(0, 3, 4 * STEPS),
)


def mlp(optimizer="sgd", dtype=None, **options):
    keras.utils.set_random_seed(0)
    model = zoo.chain(
        (8,),
        keras.layers.Dense(20, "tanh", name="a", dtype=dtype),
        keras.layers.Dense(12, "tanh", name="b", dtype=dtype),
        keras.layers.Dense(3, name="out"),
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, **options)
    return model


def fit(model, *callbacks, epochs=4, **options):
    return model.fit(
        X, Y, 4, epochs, verbose=0, shuffle=False, callbacks=list(callbacks), **options
    )


def gm(kind=recipes.GMPruningModifier, **fields):
    usual = {
        "params": "__ALL_PRUNABLE__",
        "init_sparsity": 0.1,
        "final_sparsity": 0.8,
        "start_epoch": 0,
        "end_epoch": 4,
        "update_frequency": 0.5,
    }
    return kind(**{**usual, **fields})


def manager(*modifiers):
    return recipes.ScheduledModifierManager(modifiers)


def kernel(model, name="a"):
    return model.get_layer(name).kernel.numpy()


def zeros(model, name="a"):
    return int(np.sum(kernel(model, name) == 0))


def recorder(read):
    """A list, and the callback that adds to it before each step."""
    seen = []
    return seen, keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: seen.append(read())
    )


def assert_same_weights(first, second):
    for a, b in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_array_equal(a, b)
