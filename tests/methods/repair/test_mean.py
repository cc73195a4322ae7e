import keras
import numpy as np
import pytest
from keras import layers

import unitprune
from tests import zoo
from unitprune import pruner


def propagate(model, means, gone):
    scores = {"a": [0 if unit in gone else 1 for unit in range(len(means))]}
    pruner.prune_model_with_scores(
        model, scores, True, "a", None, len(gone), {"a": means}
    )
    return model.layers[-1].bias.numpy()


def test_dense_to_dense():
    last = zoo.dense([[1, -1], [4, 4], [2, 0.5]], [0.5, -1])
    model = zoo.chain((2,), layers.Dense(3, name="a"), last)

    assert propagate(model, [2, 5, 3], [0, 2]) == pytest.approx([8.5, -1.5])


@pytest.mark.parametrize(
    ("padding", "size", "bias"),
    [("valid", 4, 19), ("same", 4, 14.875), ("same", 2, 11.5)],
)
def test_conv_to_conv_averages_over_the_border(padding, size, bias):
    model = zoo.chain((size, size, 1), zoo.conv(2, "a"), zoo.conv(1, padding=padding))
    kernel = np.stack([[[1, 2, 1], [0, 3, 0], [-1, 1, 2]], np.ones((3, 3))], -1)
    model.layers[-1].set_weights([kernel[..., None], np.ones(1)])

    assert propagate(model, [2, 7], [0]) == pytest.approx([bias])


@pytest.mark.parametrize(
    ("between", "kernel", "bias"),
    [(layers.Flatten, range(1, 9), 59), (layers.GlobalAveragePooling2D, [5, -2], -7)],
)
def test_conv_to_dense(between, kernel, bias):
    last = zoo.dense(np.reshape(kernel, (-1, 1)), [-1])
    model = zoo.chain((2, 2, 1), zoo.conv(2, "a"), between(), last)

    assert propagate(model, [9, 3], [1]) == pytest.approx([bias])


@pytest.mark.parametrize(
    ("name", "layer", "consumers"),
    [
        ("mlp", "a", ["b"]),
        ("convnet", "a", ["b"]),
        ("residual", "a", ["inner_0", "inner_1", "out"]),
        ("residual", "inner_0", ["outer_0"]),
        ("preactivation", "inner_0", ["outer_0"]),
        ("linear_bottleneck", "a", ["b"]),
    ],
)
def test_without_padding_it_equals_holding_units_at_their_means(name, layer, consumers):
    model = zoo.MODELS[name]()
    x, y = zoo.batch(model)
    _, means, _ = pruner.get_pruning_measurements(model, (x, y), layer)
    means = dict(
        zip(consumers, np.atleast_2d(means[layer]).astype("float32"), strict=True)
    )

    def call(op, *args, **kwargs):
        if op.name in means:
            held = np.arange(len(means[op.name])) < 2
            args = [keras.ops.where(held, means[op.name], args[0])]
        return op(*args, **kwargs)

    view = keras.Model(model.inputs[0], model.outputs[0])
    held = keras.models.clone_model(
        view, clone_function=lambda op: op, call_function=call
    )
    expected = zoo.predict(held, x)

    unit_pruner = pruner.UnitPruner(model, (x, y), lambda stats: np.arange(stats.width))
    unit_pruner.prune_layer(layer, pruning_count=2)
    unit_pruner.prune_layer(layer, pruning_count=2)  # Nothing is propagated twice.

    np.testing.assert_allclose(zoo.predict(model, x), expected, atol=2e-5)


def test_means_are_taken_before_pooling():
    model = zoo.chain(
        (2, 2),
        zoo.dense(np.eye(2), name="a"),
        layers.GlobalMaxPooling1D(),
        layers.Dense(2),
    )

    _, means, _ = pruner.get_pruning_measurements(
        model, (np.array([[[0, 1], [4, 5]]]), [0]), "a"
    )

    assert means["a"] == pytest.approx([2, 3])


def test_a_shared_consumer_gets_the_mean_of_its_calls_shifts():
    inputs, twice = keras.Input((1,)), zoo.dense([[1], [1]], name="twice")
    left, right = (
        zoo.dense([[0, 1]], [b, 0], n)(inputs) for n, b in (("a", 2), ("b", 6))
    )
    model = keras.Model(inputs, twice(left) + twice(right))

    pruner.UnitPruner(model, np.ones((3, 1)), "norm").prune_layer("a", 0.5)

    assert twice.bias.numpy() == pytest.approx([4])


@pytest.mark.parametrize(
    "after",
    [
        lambda: [layers.ReLU()],
        lambda: [layers.ZeroPadding2D(), layers.BatchNormalization()],
        lambda: [zoo.conv(2)],
        list,
    ],
)
def test_a_mean_with_nowhere_to_go_asks_for_add_biases(after):
    parts = zoo.conv(4, "a", activation="sigmoid"), zoo.conv(3, "b", 1, use_bias=False)
    model = zoo.chain((3, 3, 2), *parts, *after())
    x = zoo.batch(model)[0]
    before = zoo.predict(model, x)

    with pytest.raises(ValueError, match=r"bias in 'b'.*add_biases\(model\)"):
        pruner.UnitPruner(model, x, "norm").prune_layer("a", 0.5)
    copy = unitprune.add_biases(model)

    np.testing.assert_array_equal(zoo.predict(model, x), before)
    np.testing.assert_allclose(zoo.predict(copy, x), before, atol=1e-6)
    pruner.UnitPruner(copy, x, "norm").prune_layer("a", 0.5)
    assert copy.get_layer("b").bias.numpy().all()
