"""Batch norm statistics that fit the weights as they are now.

The moving averages trail the weights by some hundred steps, which ruins a short run.
This is "precise BN": Wu and Johnson 2021, "Rethinking 'Batch' in BatchNorm".
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from unitprune import backend
from unitprune.backend import keras_internals, sublayers
from unitprune.backend.tensors import Tensor, to_numpy
from unitprune.graph.execution.network import Network
from unitprune.training import kernels

# More examples cost more time, and make the statistics hardly any better.
_EXAMPLES = 2048


class Statistics:
    """The moving means and variances that training updates in a model.

    Those of a shared layer, which mix its calls, and those of batch
    renormalisation, which take part in training, are left to their averages.

    Args:
        network: The model.
        batches: Gives training batches `(x, y)`, the same each time.
        steps: The batches in an epoch. No more are read.

    Attributes:
        variables: Each layer's mean, and then its variance.
    """

    def __init__(
        self, network: Network, batches: Callable[[], Iterable[Any]], steps: int
    ) -> None:
        self._model, self._batches, self._steps = network.model, batches, steps
        shared = {id(node.op) for node in network.nodes if network.is_shared(node)}
        self._layers = [
            layer
            for _, layer in sublayers.walk(self._model)
            if isinstance(layer, keras.layers.BatchNormalization)
            and not (id(layer) in shared or getattr(layer, "renorm", False))
        ]
        self.variables = [
            variable
            for layer in self._layers
            for variable in (layer.moving_mean, layer.moving_variance)
        ]
        self._traces: dict[tuple[bool, ...], Any] = {}

    def fit(self) -> None:
        """Sets them to the statistics of the batches. Nothing else changes."""
        # A recipe can freeze layers, and a trace holds the flags that it was made with.
        trainable = tuple(layer.trainable for layer in self._layers)
        if not any(trainable):
            return
        if trainable not in self._traces:
            self._traces[trainable] = backend.compiled(self._forward, [])
        sizes, found = zip(*self._measure(self._traces[trainable]), strict=True)
        for index, layer in enumerate(self._layers):
            if layer.trainable:
                means, variances = (
                    np.array([batch[2 * index + k] for batch in found], np.float64)
                    for k in (0, 1)
                )
                mean = np.average(means, 0, sizes)
                variance = np.average(variances + np.square(means - mean), 0, sizes)
                layer.moving_mean.assign(mean)
                layer.moving_variance.assign(variance)

    @contextlib.contextmanager
    def fitted(self) -> Iterator[list[np.ndarray]]:
        """Within it they fit the weights. It yields the averages, which then return."""
        averages = [variable.numpy() for variable in self.variables]
        try:
            self.fit()
            yield averages
        finally:
            self.assign(averages)

    def assign(self, values: Iterable[np.ndarray]) -> None:
        """Gives `variables` these values."""
        for variable, value in zip(self.variables, values, strict=True):
            variable.assign(value)

    def _measure(self, forward: Any) -> Iterator[tuple[int, list[np.ndarray]]]:
        """Each batch's size and its own statistics, in the order of `variables`."""
        others = self._model.non_trainable_variables
        positions = {id(variable): index for index, variable in enumerate(others)}
        # Plain tensors, so that under a strategy every worker computes the same alone.
        weights, state = (
            [keras.ops.convert_to_tensor(variable.numpy()) for variable in variables]
            for variables in (self._model.trainable_variables, others)
        )
        count = 0
        for _, (x, _) in zip(range(self._steps), self._batches(), strict=False):
            state, size = forward(x, weights, state), len(keras.tree.flatten(x)[0])
            yield size, [to_numpy(state[positions[id(v)]]) for v in self.variables]
            if (count := count + size) >= _EXAMPLES:
                return

    def _forward(self, x: Any, weights: Any, state: Any) -> list[Tensor]:
        with kernels.fastest(self._model), contextlib.ExitStack() as undo:
            for layer in self._layers:  # The average is then the last batch's value.
                undo.enter_context(keras_internals.patch(layer, momentum=0.0))
            return self._model.stateless_call(weights, state, x, training=True)[1]
