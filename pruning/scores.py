"""Any scorer's values for a model, and how they compare with the oracle's."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from unitprune import backend
from unitprune.graph.groups.structure import Group
from unitprune.methods.scoring import correlation, registry
from unitprune.methods.scoring.correlation import Correlation
from unitprune.methods.scoring.layer_choice import Layers, choose_layers
from unitprune.methods.scoring.registry import Scorer
from unitprune.methods.statistics.activations import Collector
from unitprune.methods.statistics.cache import Statistics
from unitprune.utils import checks


@backend.library_call()
def unit_scores(
    model: keras.Model,
    data: Any,
    scorer: str | Scorer,
    layers: Layers = "all",
    loss: Any = None,
    seed: int = 8,
) -> dict[str, np.ndarray]:
    """Returns each layer's scores, [units]. The model is left untouched.

    Args:
        model: A built model.
        data: Examples, with labels if the scorer uses the loss.
        scorer: A scorer, or its name.
        layers: A layer, a list of them, or a token such as `all`.
        loss: Replaces the model's compiled loss, or else the usual one.
        seed: Drives `rand`.
    """
    function = registry.find_scorer(scorer)
    groups, statistics = _measured(model, data, layers, loss, seed)
    return {
        name: registry.score(function, statistics, group)
        for name, group in groups.items()
    }


@backend.library_call()
def oracle_correlations(
    model: keras.Model,
    data: Any,
    scorers: Sequence[str | Scorer],
    layers: Layers = "all",
    loss: Any = None,
    seed: int = 8,
) -> dict[str, Correlation]:
    """Returns each scorer's rank correlation with the oracle, by the scorer's name.

    The oracle runs the model once for each unit, so a few hundred labelled examples
    are usual. The other arguments are those of `unit_scores`.
    """
    checks.lists(scorers=scorers)
    functions = registry.distinct_scorers("scorers", scorers)
    _, statistics = _measured(model, data, layers, loss, seed)
    return {
        registry.scorer_name(function): correlation.with_oracle(function, statistics)
        for function in functions
    }


def _measured(
    model: keras.Model, data: Any, layers: Layers, loss: Any, seed: int
) -> tuple[dict[str, Group], Statistics]:
    checks.seed(seed)
    collector = Collector.of(model, data, loss)
    groups = choose_layers(collector.structure, layers)
    return groups, Statistics(collector, list(groups.values()), seed)
