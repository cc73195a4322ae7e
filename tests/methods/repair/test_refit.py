import keras
import numpy as np
import pytest
import scipy.optimize
from keras import layers

from tests import zoo
from unitprune import pruner
from unitprune.graph.execution.cursor import Cursor
from unitprune.graph.groups import discovery
from unitprune.inputs import sampling
from unitprune.methods.repair import ridge
from unitprune.methods.scoring import obs, registry
from unitprune.methods.statistics.activations import Collector
from unitprune.methods.statistics.cache import Statistics
from unitprune.methods.statistics.design_matrix import DesignMatrix


def statistics_of(model, data):
    structure, examples = discovery.open_model(model, data)
    free = [group for group in structure.groups if group.maskable]
    return structure, Statistics(Collector(structure, examples), free, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"padding": "valid"},
        {"kernel": (2, 3)},
        {"strides": 2},
        {"strides": (3, 1), "kernel": 4},
        {"dilation_rate": 2},
        {"strides": 2, "kernel": 1},
        {"data_format": "channels_first"},
    ],
)
def test_rows_times_the_matrix_are_the_convolution(options):
    model = zoo.chain((7, 8, 6), zoo.conv(3, use_bias=False, **options))
    x = zoo.batch(model, 2)[0]
    structure, _ = discovery.open_model(model, None)
    design = DesignMatrix(structure, structure.network.nodes[0])

    rows, picks = design.pick(
        Cursor(structure.network, [x]), 1000, np.random.default_rng(0)
    )

    assert len(rows) == 2 * design.positions == len(set(zip(*picks, strict=True)))
    np.testing.assert_allclose(
        rows @ design.matrix(), design.at(model(x), picks), atol=1e-5
    )


def test_elimination_is_the_greedy_order_found_by_brute_force(monkeypatch):
    model = zoo.randomized(
        zoo.chain((5, 5, 3), zoo.conv(7, "a", activation="tanh"), zoo.conv(2, "b", 2))
    )
    structure, statistics = statistics_of(model, zoo.batch(model, 40))
    group, node = structure.groups[0], structure.network.nodes[1]
    found = statistics.covariances[node]
    matrix = found.matrix + np.diag(found.ridge).astype(float)
    weights = found.folded.design_matrix.matrix() @ statistics.sensitivities[node]

    def error(gone):
        out = np.isin(found.folded.ids - group.start, gone)
        unexplained = np.linalg.inv(np.linalg.inv(matrix)[np.ix_(out, out)])
        return np.trace(weights[out].T @ unexplained @ weights[out])

    order = []
    for _ in range(7):
        order.append(
            min(set(range(7)) - set(order), key=lambda unit: error([*order, unit]))
        )
    assert obs.curve(statistics, group).order.tolist() == order

    monkeypatch.setattr(obs, "_ROUNDS", 2)
    for curve in (
        obs.curve(statistics, group),
        obs.curve(statistics, group, np.arange(7)),
    ):
        expected = [0, *(error(curve.order[: k + 1]) for k in range(7))]
        np.testing.assert_allclose(curve.errors, expected, rtol=1e-3)


def test_refit_in_place_is_least_squares():
    model = zoo.randomized(
        zoo.chain((8,), layers.Dense(6, "tanh", name="a"), layers.Dense(2))
    )
    x = zoo.batch(model, 4000)[0]
    hidden, before = model.layers[0](x).numpy(), zoo.predict(model, x)
    unit_pruner = pruner.UnitPruner(model, x, "reconstruction", repair="refit")

    unit_pruner.prune_layer("a", 0.5)

    kept = np.c_[hidden[:, unit_pruner.plan.keep["a"]], np.ones(len(x))]
    expected = kept @ np.linalg.lstsq(kept, before, rcond=None)[0]
    np.testing.assert_allclose(
        zoo.predict(unit_pruner.shrink(), x), expected, atol=5e-3
    )


@pytest.mark.parametrize("rows", [400, 12], ids=["tall", "wide"])
def test_solve_is_ridge_regression(rows, monkeypatch):
    monkeypatch.setattr(ridge, "_RIDGES", (0.3,) * 7)
    rng = np.random.default_rng(0)
    x, y = (
        rng.normal(3, 1, (rows, 20)).astype("float32"),
        rng.normal(size=(rows, 2)).astype("float32"),
    )
    centred = x - x.mean(0)
    damping = 0.3 * 20 * (x.var(0) + 0.05 * x.var(0).mean())
    expected = np.linalg.solve(centred.T @ centred + np.diag(damping), centred.T @ y)

    weights, bias = ridge.solve(
        x.copy(),
        np.zeros((20, 2), "f"),
        np.zeros(2, "f"),
        ridge.Problem(y, None, rows // 4, True),
    )

    np.testing.assert_allclose(weights, expected, atol=1e-3)
    np.testing.assert_allclose(bias, y.mean(0) - x.mean(0) @ expected, atol=1e-2)


def test_solve_nears_the_optimum_of_what_a_relu_lets_through():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 3)).astype("float32")
    target = np.maximum(x @ [1, -1, 0.5] + 0.2 * rng.normal(size=3000) - 0.3, 0)

    def loss(values):
        z = x @ values[:3] + values[3]
        return np.square(np.where(target > 0, z - target, np.maximum(z, 0))).mean()

    start = np.float32([0.7, -0.7, 0, 0])
    task = ridge.Problem(
        np.float32(target[:, None]),
        np.float32(np.where(target > 0, np.inf, 0))[:, None],
        300,
        True,
    )
    weights, bias = ridge.solve(x.copy(), start[:3, None], start[3:], task)

    best = scipy.optimize.minimize(loss, start).fun
    assert loss(np.r_[weights[:, 0], bias]) < 1.2 * best < 0.5 * loss(start)


def test_the_sample_is_uniform_seeded_and_keeps_its_labels():
    model = zoo.chain((1,), layers.Dense(1))
    values = np.arange(10_000.0)

    def draw(seed, batches):
        parts = ((part, -part) for part in np.array_split(values, batches))
        return sampling.draw(model, parts, lambda first: 1000, seed)

    (x,), labels, _ = draw(0, 77)

    assert len(np.unique(x)) == 1000 and np.histogram(x, 5, (0, 10_000))[0].min() > 160
    np.testing.assert_array_equal(x[:, 0], -labels)
    np.testing.assert_array_equal(draw(0, 1).inputs[0], x)
    assert not np.array_equal(draw(1, 77).inputs[0], x)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("group_magnitude", [9 + 4 + 1, 16 + 1 + 0, 0 + 9 + 4]),
        ("bn_scale", [2, 1, 3]),
        ("fpgm", [5 + 3, 5 + 4, 3 + 4]),
        ("lamp", [14 / 31, 1, 13 / 44]),
        ("variance", [36, 16, 0]),
        ("gate_gradient", [36, 0, 0]),
    ],
)
def test_criteria_by_hand(name, expected):
    first = zoo.dense([[3, 0, 0], [0, 4, 0]], name="a")
    norm = layers.BatchNormalization(epsilon=0)
    model = zoo.chain((2,), first, norm, zoo.dense([[1], [0], [2]]))
    norm.gamma.assign([-2, 1, 3])
    model.compile("sgd", lambda y, output: keras.ops.sum(y * output, axis=-1))
    structure, statistics = statistics_of(
        model, (np.array([[1, 1], [-1, -1]]), np.ones((2, 1)))
    )

    scores = registry.score(registry.find_scorer(name), statistics, structure.groups[0])

    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_rare_large_rows_do_not_make_a_relu_fit_diverge():
    """Deep networks have such rows, as at an image's corner."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(12000, 12)).astype("float32")
    x[rng.choice(len(x), 8)] *= 100
    weights, bias = rng.normal(size=(12, 50)).astype("float32"), np.full(50, -9, "f")
    target = np.maximum(x @ (weights + 0.3 * rng.normal(size=weights.shape)) + bias, 0)
    ceiling = np.where(target > 0, np.float32(np.inf), np.float32(0))
    problem = ridge.Problem(target.astype("float32"), ceiling, 1500, True)

    fitted = ridge.solve(x.copy(), weights, bias, problem)

    def errors(weights, bias):
        return np.square(np.maximum(x @ weights + bias, 0) - target).sum(axis=0)

    assert (errors(*fitted) < errors(weights, bias)).all()
