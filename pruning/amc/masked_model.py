"""The masked copy of a model that episodes prune, repair, train and evaluate."""

import functools
from typing import Any

import keras
import numpy as np

from unitprune.amc.config import AmcConfig
from unitprune.graph.groups import costs
from unitprune.graph.groups.structure import Group, Keep, Structure
from unitprune.graph.surgery import copying, planning
from unitprune.graph.surgery.plan import Plan
from unitprune.inputs import sampling
from unitprune.inputs.examples import Examples
from unitprune.methods import masks
from unitprune.methods.evaluation.evaluator import Evaluator
from unitprune.methods.repair import apply, biases
from unitprune.methods.repair import registry as repairs
from unitprune.methods.scoring import scorers
from unitprune.methods.scoring.unit_stats import UnitStats
from unitprune.methods.statistics.activations import Collector
from unitprune.methods.statistics.cache import Statistics
from unitprune.methods.task.description import describe
from unitprune.training import batch_norm, feed
from unitprune.training.loop import Loop, supervised

_MOMENTUM = 0.9
_WEIGHT_DECAY = 1e-4
_CALIBRATION_EXAMPLES = 1024
_CACHE_BYTES = 2**30


class MaskedModel:
    """A copy that is traced once. Only its weights and masks change.

    Args:
        original: The user's model, which is left untouched.
        visited: Its groups that episodes prune.
        config: The settings.
        validation: Labelled examples.
        train_data: Labelled examples for fine-tuning, or None.
        calibration_data: Examples for the reconstruction. None means `validation`.

    Attributes:
        structure: The copy's structure. Its units have the original's ids.
    """

    def __init__(
        self,
        original: Structure,
        visited: list[Group],
        config: AmcConfig,
        validation: Examples,
        train_data: Any,
        calibration_data: Any,
    ) -> None:
        self._config = config
        self._task = describe(original, validation)
        self._task.targets(validation.first(1))
        self.structure, self._added = biases.with_biases(
            original, visited if config.reconstructs else (), validation
        )
        model = self.structure.model
        self._groups = {g.name: self.structure.by_name[g.name] for g in visited}
        self._validation = validation.cached(_CACHE_BYTES)
        self._evaluator = Evaluator(self.structure.network, self._task)
        self._train = None if train_data is None else Examples(model, train_data)
        source = self._validation if calibration_data is None else calibration_data
        self.sample = Examples(
            model, sampling.draw(model, source, lambda _: _CALIBRATION_EXAMPLES, 0)
        )
        self._statistics = Statistics(
            Collector(self.structure, self.sample), list(self._groups.values()), 0
        )
        if config.reconstructs:
            _ = self._statistics.covariances  # Now, before any episode's masks.
        self._repair = "refit" if config.reconstructs else "none"
        masks.attach(self.structure, self._groups.values())
        self._start = [keras.ops.convert_to_numpy(v) for v in model.variables]
        self._variables = model.variables
        self._first_keep = masks.current(self.structure)

    def reset(self) -> None:
        """Restores the original weights."""
        masks.assign(self.structure, self._first_keep)
        for variable, value in zip(self._variables, self._start, strict=True):
            variable.assign(value)

    def scores(self, group: Group) -> np.ndarray:
        """The mean size of the weights that make, or that read, each unit."""
        stats = UnitStats(self._statistics, self._groups[group.name])
        by_consumer = self._config.pruning_pattern == "channels"
        weights = stats.outgoing.T if by_consumer else np.concatenate(stats.kernels)
        return scorers.norm_score(weights, order=1)

    def cut(self, keep: Keep) -> None:
        """Masks the units that `keep` leaves out, after any reconstruction."""
        repair = repairs.compute(self._repair, self._statistics, keep)
        apply.mask_and_repair(self.structure, keep, repair)

    def refitted(self, plan: Plan) -> Structure:
        """A plan's narrow model, with the layer-by-layer refit of `prune()`."""
        self.reset()
        edits = planning.edits_of(self.structure, plan)
        return apply.rebuild_and_repair(
            self._statistics, edits, "refit", self.sample
        ).structure

    def evaluate(self) -> tuple[float, float, float]:
        """Top-1 and top-5 accuracy in percent, and the loss."""
        loss, top1, top5 = self._evaluator(self._validation)
        return 100 * top1, 100 * top5, loss

    def train(self, epochs: int, seed: int) -> list[float]:
        """Fine-tunes with a fresh optimizer. Returns top-1 after each epoch."""
        loop, batches, statistics = self._training
        optimizer, found = self.structure.model.optimizer, []
        for variable in optimizer.variables:
            if variable is not optimizer.learning_rate:
                variable.assign(keras.ops.zeros_like(variable))
        for epoch in range(epochs):
            loop.run(batches.dataset(seed + epoch), (epoch + 1) * batches.steps, None)
            statistics.fit()
            found.append(self.evaluate()[0])
        return found

    @functools.cached_property
    def _training(self) -> tuple[Loop, feed.Batches, batch_norm.Statistics]:
        config, model = self._config, self.structure.model
        rate = float(config.ft_learning_rate)
        # Keras's decay is not part of the gradient, so momentum does not amplify it.
        decay = _WEIGHT_DECAY / (1 - _MOMENTUM)
        model.compile(
            keras.optimizers.SGD(rate, _MOMENTUM, weight_decay=decay), jit_compile=False
        )
        model.optimizer.build(model.trainable_weights)
        batches = feed.Batches(
            model, self._train, self._task.targets, config.ft_batch_size
        )
        statistics = batch_norm.Statistics(
            self.structure.network, lambda: batches.dataset(0), batches.steps
        )
        return Loop(model, supervised(self._task), []), batches, statistics

    def plan(self) -> Plan:
        """The units that stay now."""
        return planning.plan_of(
            self.structure, masks.current(self.structure), self._added
        )

    def narrow_weights(self) -> list[np.ndarray]:
        """The weights that the shrunk model would have now."""
        structure, keep = self.structure, masks.current(self.structure)
        return [
            copying.narrowed(structure, keep, w, keras.ops.convert_to_numpy(w))
            for w in structure.model.weights
        ]

    def kernel_weights(self, keep: Keep) -> int:
        """The number of weights in kernels, if the units in `keep` stay."""
        kernels = (w for w in self.structure.model.weights if len(w.shape) > 1)
        return sum(costs.size(self.structure, kernel, keep) for kernel in kernels)
