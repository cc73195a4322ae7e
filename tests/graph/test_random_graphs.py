"""Random graphs, against a reference that tracks channels by hand.

Every tensor is [4, 4, channels]. The reference notes for each channel the set of
(layer, index) pairs that it stands for, and zeroes the consumers' rows.
"""

import dataclasses

import keras
import numpy as np
import pytest
from keras import layers

import unitprune
from tests import zoo


class Graph:
    def __init__(self, seed):
        self.rng, self.inputs = np.random.default_rng(seed), keras.Input((4, 4, 2))
        self.ties, self.rows, self.made, self.branches = [], [], [], []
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

    def residual(self, x, units):
        layer = zoo.conv(len(units), activation="tanh")
        branch, own = self.produce(layer, x, len(units))
        self.rows.append((layer.kernel, -2, units))
        self.ties += zip(units, own, strict=True)
        self.branches.append(layer)
        return x + branch, units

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


@pytest.mark.parametrize("seed", range(12))
def test_all_three_edits_of_a_random_graph(seed):
    graph = Graph(seed)
    steps = [graph.product, graph.each, graph.depthwise, graph.merge, graph.concatenate]
    for index in graph.rng.integers(len(steps), size=4):
        graph.pool.append(steps[index](*graph.pool[-1]))
        graph.pool.append(graph.residual(*graph.pool[-1]))
    (x, units), out = graph.pool[-1], layers.Dense(2)
    model = zoo.randomized(keras.Model(graph.inputs, out(x)))
    analysis, rng = unitprune.analyze(model), graph.rng
    chosen = {g.name: [0] for g in analysis.groups if g.maskable and g.width > 3}
    dropped = [graph.branches[i] for i in rng.choice(4, 2, replace=False)]
    split = [
        model.get_layer(name) for name in analysis.splittable if rng.random() < 0.6
    ]
    plan = dataclasses.replace(
        unitprune.plan_removal(model, chosen),
        ranks={layer.name: 2 for layer in split},
        dropped=tuple(layer.name for layer in dropped),
    )

    small = unitprune.apply_plan(model, plan)

    gone = graph.closure({(name, 0) for name in chosen})
    zero_rows([*graph.rows, (out.kernel, 0, units)], gone)
    for layer in split:
        count = layer.kernel.shape[-1]
        truncate(layer.kernel, 2, [(layer.name, i) not in gone for i in range(count)])
    for layer in dropped:
        layer.set_weights([0 * weight for weight in layer.get_weights()])
    x = zoo.batch(model)[0]
    np.testing.assert_allclose(zoo.predict(small, x), zoo.predict(model, x), 1e-3, 1e-3)
    names = {layer.name for layer in small.layers}
    assert not names & {layer.name for layer in dropped}
    assert names >= {f"{layer.name}_rank" for layer in split if layer not in dropped}


def zero_rows(rows, gone):
    for variable, axis, read in rows:
        live = np.array([unit not in gone for unit in read], "float32")
        variable.assign(
            np.moveaxis(np.moveaxis(variable.numpy(), axis, -1) * live, -1, axis)
        )


def truncate(kernel, rank, live_outputs):
    """Keeps a kernel's largest components, as (row, input) by (column, output)."""
    values = kernel.numpy() * live_outputs
    values = values if values.ndim == 4 else values[None, None]
    by_rows = values.transpose(0, 2, 1, 3)
    matrix = by_rows.reshape(by_rows.shape[0] * by_rows.shape[1], -1)
    left, singular, right = np.linalg.svd(matrix, full_matrices=False)
    nearest = (left[:, :rank] * singular[:rank]) @ right[:rank]
    kernel.assign(
        nearest.reshape(by_rows.shape).transpose(0, 2, 1, 3).reshape(kernel.shape)
    )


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
    zero_rows([*graph.rows, (out.kernel, 0, units)], gone)
    x = zoo.batch(model)[0]
    np.testing.assert_allclose(zoo.predict(small, x), zoo.predict(model, x), 1e-3, 1e-4)
    assert bool(chosen) == (small.count_params() < model.count_params())
