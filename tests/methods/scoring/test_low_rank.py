import numpy as np
import pytest
from keras import layers

from tests import zoo
from unitprune.graph.groups import discovery
from unitprune.graph.surgery.splits import Split
from unitprune.methods.scoring import low_rank
from unitprune.methods.statistics import design_matrix
from unitprune.methods.statistics.activations import Collector
from unitprune.methods.statistics.cache import Statistics
from unitprune.methods.task.description import describe

RNG = np.random.default_rng(0)


def analysed(model, x):
    """The statistics of the first layer of a regression, and that layer's node."""
    structure, examples = discovery.open_model(model, x.astype("float32"))
    collector = Collector(structure, examples)
    collector.task = describe(structure, examples, "regression")
    node = structure.network.find("a")
    return Statistics(collector, [], 0, [node]), node


def spectrum(statistics, node):
    kernel, keep = statistics.structure.linear(node).kernel.numpy(), statistics.keep
    return kernel, low_rank.spectrum(statistics, node, kernel, keep, centred=True)


def test_the_errors_are_those_of_reduced_rank_regression():
    x = RNG.normal(size=(4000, 6)) * [5, 3, 2, 1, 1, 1] + 3
    model = zoo.chain((6,), zoo.dense(RNG.normal(size=(6, 5)), name="a"))
    statistics, node = analysed(model, x)

    kernel, found = spectrum(statistics, node)

    weighted = (x - x.mean(0)) @ kernel @ statistics.sensitivities[node]
    squares = np.square(np.linalg.svd(weighted / len(x) ** 0.5, compute_uv=False))
    np.testing.assert_allclose(
        found.errors[:-1], squares[::-1].cumsum()[::-1], rtol=0.05
    )
    np.testing.assert_allclose(
        found.factors.first @ found.factors.second, kernel, atol=1e-4
    )


@pytest.mark.parametrize("most_columns", [5000, 10], ids=["whole", "variances only"])
def test_a_convolution_keeps_the_channels_that_vary(most_columns, monkeypatch):
    monkeypatch.setattr(design_matrix, "MOST_COLUMNS", most_columns)
    x = RNG.normal(size=(300, 6, 6, 4)) * [0.01, 1, 0.01, 0.01]
    model = zoo.chain((6, 6, 4), layers.Conv2D(5, 3, name="a"))
    statistics, node = analysed(model, x)
    _, found = spectrum(statistics, node)
    expected, split = zoo.predict(model, x), Split(statistics.structure, node)

    errors = []
    for factors in (
        found.factors.truncated(3),
        split.plain_factors(statistics.keep, 3),
    ):
        model.layers[0].kernel.assign(split.kernel(factors))
        errors.append(
            np.square(zoo.predict(model, x) - expected).mean() / expected.var()
        )

    assert errors[0] < 0.01 and errors[1] > 0.2


def test_sensitivities_are_the_covariance_of_the_gradients():
    later = RNG.normal(size=(4, 3))
    first = zoo.dense(RNG.normal(size=(6, 4)), name="a")
    statistics, node = analysed(
        zoo.chain((6,), first, zoo.dense(later)), RNG.normal(size=(4000, 6))
    )
    (output,) = statistics.collector.task.outputs

    root = statistics.sensitivities[node]

    # A unit direction among 3 outputs has the covariance I / 3. A fifth of the result
    # is then pulled to its diagonal, and a fifth of that to the diagonal's mean.
    exact = (later / output.spread) @ (later / output.spread).T / 3
    diagonal = 0.8 * exact.diagonal() + 0.2 * exact.diagonal().mean()
    expected = 0.8 * exact + 0.2 * np.diag(diagonal)
    np.testing.assert_allclose(root @ root.T, expected, atol=0.06 * exact.max())
