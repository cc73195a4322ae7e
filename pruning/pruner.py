"""Pruning in place, by the method of "Mean Replacement Pruning" (Evci et al.).

Fractions and counts are totals for a layer: units that are already masked count
towards them, and never return. Pruning a layer prunes its whole group.
"""

from collections.abc import Mapping
from typing import Any

import gin
import keras
import numpy as np

from unitprune import analysis, backend
from unitprune.graph.groups import discovery
from unitprune.graph.groups.structure import Group, Structure
from unitprune.graph.surgery import planning
from unitprune.graph.surgery.plan import Plan
from unitprune.methods import masks
from unitprune.methods.repair import apply, biases, mean
from unitprune.methods.repair import registry as repairs
from unitprune.methods.scoring import registry, selection
from unitprune.methods.scoring.layer_choice import Layers, choose_layers
from unitprune.methods.scoring.registry import Scorer
from unitprune.methods.scoring.scorers import norm_score, random_score
from unitprune.methods.statistics.activations import Collector
from unitprune.methods.statistics.cache import Statistics
from unitprune.utils import checks

__all__ = [
    "ALL_SCORING_FUNCTIONS",
    "UnitPruner",
    "get_pruning_measurements",
    "norm_score",
    "process_layers2prune",
    "prune_model_with_scores",
    "random_score",
]

ALL_SCORING_FUNCTIONS = ["norm", "abs_mrs", "abs_rs", "mrs", "rs", "rand"]

ByLayer = dict[str, np.ndarray]


@gin.configurable(allowlist=["pruning_method", "is_bp", "repair"])
class UnitPruner:
    """Masks a model's units in place, and scores them anew on every call.

    In the methods, None means the value given here.

    Args:
        model: A built model.
        subset_val: The examples to score on: `(x, y)`, or batches of them.
        pruning_method: A scorer, or its name.
        is_bp: Whether a pruned unit's mean moves into the next layers' biases.
            Wherever it is taken, it may also be the name of a repair.
        loss: Replaces the model's compiled loss, or else cross-entropy.
        seed: Drives the `rand` scorer.
        repair: "none", "mean", "refit" or a registered repair, in place of `is_bp`.
    """

    @backend.library_call()
    def __init__(
        self,
        model: keras.Model,
        subset_val: Any,
        pruning_method: str | Scorer = "abs_mrs",
        is_bp: bool | str = True,
        loss: Any = None,
        seed: int = 8,
        repair: str | None = None,
    ) -> None:
        self.model, self.pruning_method = model, pruning_method
        self.repair = repairs.repair_name(is_bp if repair is None else repair)
        self._resolve(None, None)
        checks.seed(seed)
        self._collector, self._seed = Collector.of(model, subset_val, loss), seed
        self._structure = self._collector.structure
        # Now, so that a training step that is traced later obeys every later cut.
        masks.attach(self._structure, (g for g in self._structure.groups if g.maskable))

    @property
    def is_bp(self) -> bool:
        """Whether the repair is bias propagation."""
        return self.repair == "mean"

    @property
    def plan(self) -> Plan:
        """The units that stay, so far."""
        return planning.plan_of(self._structure, masks.current(self._structure))

    @backend.library_call()
    def prune_layer(
        self,
        layer_name: str,
        pruning_factor: float = 0.1,
        pruning_count: int | None = None,
        pruning_method: str | Scorer | None = None,
        is_bp: bool | str | None = None,
    ) -> None:
        """Masks a layer's lowest-scoring units, up to a total.

        Args:
            layer_name: The layer.
            pruning_factor: The total as a share of the units, in [0, 1).
            pruning_count: The total as a number, which wins over the share.
            pruning_method: A scorer or its name, for this call.
            is_bp: Whether to propagate biases, or a repair's name, for this call.
        """
        scorer, repair = self._resolve(pruning_method, is_bp)
        structure = self._structure
        chosen = structure.maskable_groups(layer_name)
        if pruning_count is not None:
            chosen = [structure.maskable_group(layer_name)]
        totals = {
            g: _total(g, pruning_factor, pruning_count, smallest_count=1)
            for g in chosen
        }
        keep = masks.current(structure)
        chosen = [g for g in chosen if totals[g] > (~keep[g.ids]).sum()]
        if not chosen:
            return
        biases.require_biases(structure, [] if repair == "none" else chosen)
        statistics = Statistics(self._collector, chosen, self._seed)
        for group in chosen:
            scores = registry.score(scorer, statistics, group)
            keep = selection.without_lowest(keep, group, scores, totals[group])
        apply.mask_and_repair(
            structure, keep, repairs.compute(repair, statistics, keep)
        )

    @backend.library_call()
    def prune_one_unit(
        self,
        pruning_pool: Layers,
        baselines: Mapping[str, float] | None = None,
        normalized_scores: bool = True,
        pruning_method: str | Scorer | None = None,
        is_bp: bool | str | None = None,
    ) -> tuple[str, int]:
        """Masks the one unit with the lowest score in any of several layers.

        Args:
            pruning_pool: The layers, as for `process_layers2prune`. Those with
                one unit left are skipped, and ties go to the earlier one.
            baselines: Subtracted from a layer's scores, after normalising.
            normalized_scores: Whether to divide each layer's scores by their
                L2 norm.
            pruning_method: A scorer or its name, for this call.
            is_bp: Whether to propagate biases, or a repair's name, for this call.

        Returns:
            The unit's group, by name, and its index.
        """
        scorer, repair = self._resolve(pruning_method, is_bp)
        structure, keep = self._structure, masks.current(self._structure)
        pool = choose_layers(structure, pruning_pool)
        offsets = {structure.maskable_group(k): v for k, v in (baselines or {}).items()}
        candidates = [group for group in pool.values() if keep[group.ids].sum() > 1]
        if not candidates:
            raise ValueError(
                f"No unit is left to prune in {checks.listing(pool)}: a layer keeps "
                "its last one."
            )
        biases.require_biases(structure, [] if repair == "none" else candidates)
        statistics = Statistics(self._collector, candidates, self._seed)
        scores = {g: registry.score(scorer, statistics, g) for g in statistics.groups}
        group, unit = selection.lowest_overall(keep, scores, offsets, normalized_scores)
        keep[group.start + unit] = False
        if repairs.REPAIRS[repair].changes_kernels:  # Only this group's covariances.
            statistics = statistics.only(group)
        apply.mask_and_repair(
            structure, keep, repairs.compute(repair, statistics, keep)
        )
        return group.name, unit

    @backend.library_call()
    def shrink(self) -> keras.Model:
        """A new, narrower model without the masked units, which predicts the same."""
        # Traced anew, since a subclass's `call` may read weights that have trained.
        return analysis.remove_masked(self.model, self._collector.examples)

    def _resolve(self, method: Any, is_bp: bool | str | None) -> tuple[Scorer, str]:
        repair = self.repair if is_bp is None else repairs.repair_name(is_bp)
        method = self.pruning_method if method is None else method
        return registry.find_scorer(method), repair


def get_pruning_measurements(
    model: keras.Model,
    subset_val: Any,
    layers2prune: Layers,
    loss: Any = None,
    seed: int = 8,
) -> tuple[dict[str, ByLayer], ByLayer, ByLayer]:
    """Scores some layers with all six methods, and leaves the model untouched.

    Returns:
        `scores[method][layer]`, `mean_values[layer]` and `l2_norms[layer]`, each
        [units]. Where a group is measured at several tensors, as a residual
        stream is, the last two are [tensors, units].
    """
    checks.seed(seed)
    collector = Collector.of(model, subset_val, loss)
    layers = choose_layers(collector.structure, layers2prune)
    statistics = Statistics(collector, list(layers.values()), seed)
    scores = {
        method: {
            name: registry.score(registry.find_scorer(method), statistics, group)
            for name, group in layers.items()
        }
        for method in ALL_SCORING_FUNCTIONS
    }
    moments = {name: statistics.moments[group] for name, group in layers.items()}
    return (
        scores,
        {name: _unstacked(found.mean) for name, found in moments.items()},
        {name: _unstacked(found.l2norm) for name, found in moments.items()},
    )


def prune_model_with_scores(
    model: keras.Model,
    scores: Mapping[str, Any],
    is_bp: bool,
    layers2prune: Layers,
    pruning_factor: float | Mapping[str, float] | None = None,
    pruning_count: int | Mapping[str, int] | None = None,
    mean_values: Mapping[str, Any] | None = None,
    data: Any = None,
    input_shapes: Mapping[str, Any] | None = None,
) -> dict[str, list[np.ndarray]]:
    """Masks layers in place, in the order given, by scores that are already known.

    Args:
        model: A built model.
        scores: Each layer's scores, [units].
        is_bp: Whether a pruned unit's mean moves into the next layers' biases.
        layers2prune: As for `process_layers2prune`.
        pruning_factor: The total to prune as a share, for all layers or by layer.
        pruning_count: The total as a number, which wins. It may be 0.
        mean_values: From `get_pruning_measurements`. Needed with `is_bp`.
        data: Examples, needed only where the model leaves its input size open.
        input_shapes: Each layer's, as code for google-research/deadunits passes them,
            by name or in the place of `data`. They are not needed.

    Returns:
        `[scores, mask]` for each layer. A mask is 1 for the units that stay.
    """
    checks.booleans(is_bp=is_bp)
    both_by_layer = isinstance(data, Mapping) and isinstance(scores, Mapping)
    if both_by_layer and data.keys() & scores.keys():
        data = None  # These are `input_shapes`.
    structure, _ = discovery.open_model(model, data)
    layers = choose_layers(structure, layers2prune)
    # The whole cut is worked out first, so that bad input leaves the model as it is.
    keep, means, result = masks.current(structure), {}, {}
    for name, group in layers.items():
        values = registry.checked(
            _entry(scores, name, "scores"), group, keep, "`scores`"
        )
        factor, count = (
            x.get(name) if isinstance(x, Mapping) else x
            for x in (pruning_factor, pruning_count)
        )
        keep = selection.without_lowest(
            keep, group, values, _total(group, factor, count, 0)
        )
        if is_bp:
            means[group] = _means(structure, group, mean_values, name)
        result[name] = [values, keep[group.ids].astype(np.float32)]
    biases.require_biases(structure, means)
    apply.mask_and_repair(structure, keep, mean.mean_repair(structure, means, keep))
    return result


def process_layers2prune(
    layers2prune: Layers, model: keras.Model, data: Any = None
) -> list[str]:
    """The layer names that a list, a name or a token stands for.

    The tokens are `all` (one layer of every prunable group), `firstconv`,
    `midconv`, `lastconv` and `firstdense`.
    """
    return list(choose_layers(discovery.open_model(model, data)[0], layers2prune))


def _total(group: Group, factor: Any, count: Any, smallest_count: int) -> int:
    if count is None:
        checks.fractions(pruning_factor=factor)
        count = selection.count_for(factor, group.width)
    else:
        checks.integers(smallest_count, pruning_count=count)
    selection.require_survivor(group, count)
    return int(count)


def _entry(values: Mapping[str, Any] | None, name: str, argument: str) -> Any:
    if not isinstance(values, Mapping) or name not in values:
        raise ValueError(
            f"`{argument}` must be a dict with an entry for layer {name!r}. "
            "`get_pruning_measurements` gives one."
        )
    return values[name]


def _means(structure: Structure, group: Group, values: Any, name: str) -> np.ndarray:
    means = np.atleast_2d(np.asarray(_entry(values, name, "mean_values"), float))
    shape = len(structure.taps(group)), group.width
    if means.shape != shape or not np.isfinite(means).all():
        raise ValueError(
            f"`mean_values[{name!r}]` must be finite, of shape {shape}: a row for each "
            f"tensor that the layer's units are read from. Got shape {means.shape}."
        )
    return means


def _unstacked(rows: np.ndarray) -> np.ndarray:
    return rows[0] if len(rows) == 1 else rows
