"""Random graphs, against a reference that tracks channels by hand.

Every tensor is [4, 4, channels]. The reference notes for each channel the set of
(layer, index) pairs that it stands for, and zeroes the consumers' rows.
"""

import keras
import numpy as np
import pytest
from keras import layers

import unitprune
from tests import zoo


class Graph:
    def __init__(self, seed):
        self.rng, self.inputs = np.random.default_rng(seed), keras.Input((4, 4, 2))
        self.ties, self.rows, self.made = [], [], []
        self.pool = [self.produce(zoo.conv(6, activation="tanh"), self.inputs, 6)]

    def produce(self, layer, x, width):
        self.made.append((layer.name, width))
        return layer(x), [(layer.name, index) for index in range(width)]

    def product(self, x, units, width=None):
        width = width or int(self.rng.integers(4, 8))
        layer, name, axis = [
            (zoo.conv(width, activation="tanh"), "kernel", -2),
            (layers.Dense(width, "sigmoid"), "kernel", -2),
            (layers.Conv2DTranspose(width, 2, padding="same"), "kernel", -1),
            (layers.SeparableConv2D(width, 3, padding="same"), "pointwise_kernel", -2),
            (
                layers.EinsumDense("bhwc,cd->bhwd", (4, 4, width), bias_axes="d"),
                "kernel",
                0,
            ),
        ][self.rng.integers(5)]
        result = self.produce(layer, x, width)
        self.rows.append((getattr(layer, name), axis, units))
        return result

    def each(self, x, units):
        options = [
            layers.BatchNormalization(),
            layers.PReLU(shared_axes=(1, 2)),
            layers.MaxPooling2D(2, 1, "same"),
            layers.GroupNormalization(-1),
            layers.LayerNormalization(axis=1),
            layers.Permute((2, 1, 3)),
            lambda x: keras.ops.sigmoid(x) * 0.5 - x,
            lambda x: x * keras.ops.mean(x, (1, 2), keepdims=True),
            lambda x: layers.Reshape(x.shape[1:])(layers.Flatten()(x)),
            lambda x: layers.Cropping2D(2)(layers.UpSampling2D()(x)),
        ]
        return options[self.rng.integers(len(options))](x), units

    def depthwise(self, x, units):
        layer = layers.DepthwiseConv2D(2, padding="same", depth_multiplier=2)
        return layer(x), [unit for unit in units for _ in range(2)]

    def merge(self, x, units):
        other, more = self.product(*self.pick(), len(units))
        self.ties += zip(units, more, strict=True)
        kind = (layers.Add, layers.Multiply, layers.Maximum)[self.rng.integers(3)]
        return kind()([x, other]), units

    def concatenate(self, x, units):
        other, more = self.pick()
        return layers.Concatenate()([x, other]), units + more

    def rotate(self, x, units):
        cut = len(units) // 2
        first, second = (
            keras.ops.split(x, [cut], -1) if cut % 2 else (x[..., :cut], x[..., cut:])
        )
        return keras.ops.concatenate([second, first], -1), units[cut:] + units[:cut]

    def recur(self, x, units):
        layer = (layers.GRU, layers.LSTM)[self.rng.integers(2)](
            5, return_sequences=True
        )
        y, own = self.produce(layer, layers.Reshape((16, len(units)))(x), 5)
        self.rows += [
            (layer.cell.kernel, 0, units),
            (layer.cell.recurrent_kernel, 0, own),
        ]
        return layers.Reshape((4, 4, 5))(y), own

    def pick(self):
        return self.pool[self.rng.integers(len(self.pool))]

    def closure(self, gone):
        while (
            more := {
                b for pair in self.ties for a, b in (pair, pair[::-1]) if a in gone
            }
            - gone
        ):
            gone |= more
        return gone


@pytest.mark.parametrize("seed", range(30))
def test_a_random_cut_of_a_random_graph(seed):
    graph = Graph(seed)
    steps = [graph.product, graph.each, graph.each, graph.depthwise, graph.merge]
    steps += [graph.concatenate, graph.rotate, graph.recur]
    for index in graph.rng.integers(len(steps), size=7):
        graph.pool.append(steps[index](*graph.pool[-1]))
    (x, units), out = graph.pool[-1], layers.Dense(2)
    model = zoo.randomized(keras.Model(graph.inputs, out(x)))
    # Groups that slices have left with one unit cannot lose it.
    groups = unitprune.analyze(model).groups
    single = {name for group in groups if group.width == 1 for name in group.producers}
    chosen = {
        name: [int(graph.rng.integers(n))]
        for name, n in graph.made
        if name not in single
    }
    while True:
        try:
            small = unitprune.remove_units(model, chosen)
            break
        except ValueError as error:
            assert "at least one must stay" in str(error)
            chosen.popitem()

    gone = graph.closure({(name, index) for name, (index,) in chosen.items()})
    for variable, axis, read in (*graph.rows, (out.kernel, 0, units)):
        live = np.array([unit not in gone for unit in read], "float32")
        variable.assign(
            np.moveaxis(np.moveaxis(variable.numpy(), axis, -1) * live, -1, axis)
        )
    x = zoo.batch(model)[0]
    np.testing.assert_allclose(zoo.predict(small, x), zoo.predict(model, x), 1e-3, 1e-4)
    assert bool(chosen) == (small.count_params() < model.count_params())
