import keras
import numpy as np
import pytest

from tests import zoo
from unitprune import pruner
from unitprune.graph.execution.network import Network
from unitprune.graph.groups import discovery
from unitprune.methods import sweeps
from unitprune.methods.evaluation.evaluator import Evaluator
from unitprune.methods.scoring import selection
from unitprune.methods.statistics.activations import Collector
from unitprune.methods.statistics.cache import Statistics
from unitprune.methods.sweeps import CutEvaluator, CutSeries


def figures(model, x, y):
    output = zoo.predict(model, x)
    logits = np.log(output) if np.allclose(output.sum(-1), 1) else output
    loss = keras.losses.sparse_categorical_crossentropy(y, logits, True)
    return np.mean(loss), np.mean(output.argmax(-1) == y)


def test_a_short_last_chunk_is_weighted_by_its_examples(monkeypatch):
    monkeypatch.setattr(Network, "chunk_size", lambda self, **_: 5)
    model = zoo.mlp()
    structure, examples = discovery.open_model(model, zoo.batch(model))

    found = Evaluator(structure.network, Collector(structure, examples).task)(examples)[
        :2
    ]

    assert found == pytest.approx(figures(model, *zoo.batch(model)), rel=1e-5)


@pytest.mark.parametrize("name", zoo.MODELS)
@pytest.mark.parametrize("together", [False, True], ids=["first group", "all groups"])
def test_a_trial_equals_pruning_a_fresh_copy(name, together, monkeypatch):
    monkeypatch.setattr(Network, "chunk_size", lambda self, **_: 7)
    model = zoo.MODELS[name]()
    data, weights = zoo.batch(model), model.get_weights()
    structure, examples = discovery.open_model(model, data)
    chosen = [g for g in structure.groups if g.maskable][: None if together else 1]
    collector = Collector(structure, examples)
    statistics = Statistics(collector, chosen, 0)
    means = statistics.means()
    scores = {g.name: np.random.default_rng(0).random(g.width) for g in chosen}
    cuts = [structure.keep_all()] * 3
    for g in chosen:
        cuts = [
            selection.without_lowest(c, g, scores[g.name], k)
            for c, k in zip(cuts, (0, 1, 3), strict=True)
        ]

    runner = CutEvaluator(structure, chosen, collector.task)
    ((found,),) = runner.evaluate(
        statistics, [examples], [CutSeries(cuts, ["none", "mean"])]
    )

    np.testing.assert_equal(model.get_weights(), weights)
    np.testing.assert_allclose(found[0], [figures(model, *data)] * 2, rtol=1e-4)
    for is_bp in (False, True):
        by_name = {g.name: mean for g, mean in means.items()}
        for row, count in ((1, 1), (2, 3)):
            copy = zoo.MODELS[name]()
            copy.set_weights(weights)
            pruner.prune_model_with_scores(
                copy, scores, is_bp, list(scores), None, count, by_name
            )
            np.testing.assert_allclose(
                found[row, int(is_bp)], figures(copy, *data), rtol=1e-4
            )


@pytest.mark.parametrize("name", zoo.MODELS)
def test_a_refit_trial_equals_refitting_a_fresh_copy(name, monkeypatch):
    monkeypatch.setattr(sweeps, "_KERNEL_BYTES", 1)
    model = zoo.MODELS[name]()
    data = zoo.batch(model)
    structure, examples = discovery.open_model(model, data)
    group = next(g for g in structure.groups if g.maskable)
    collector, scores = Collector(structure, examples), np.arange(group.width)
    cuts = [
        selection.without_lowest(structure.keep_all(), group, scores, k) for k in (0, 2)
    ]

    ((found,),) = CutEvaluator(structure, [group], collector.task).evaluate(
        Statistics(collector, [group], 0),
        [examples],
        [CutSeries(cuts, ["refit", "none"])],
    )

    np.testing.assert_allclose(found[0], [figures(model, *data)] * 2, rtol=1e-4)
    pruner.UnitPruner(model, data, lambda stats: scores, "refit").prune_layer(
        group.name, 0, 2
    )
    np.testing.assert_allclose(found[1, 0], figures(model, *data), rtol=1e-4)
