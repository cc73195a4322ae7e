"""What a scorer may know about a group, measured only when it asks."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from unitprune.graph.groups.structure import Group
from unitprune.methods.scoring import obs
from unitprune.methods.statistics.activations import Taylor
from unitprune.methods.statistics.cache import Statistics


class UnitStats:
    """The argument of a scorer: one group's weights and statistics.

    Activations are taken after batch norm and the nonlinearity, and before any
    pooling. Where a group has several such tensors, as a residual stream does,
    `mean`, `variance` and `l2norm` are averaged over them.

    Attributes:
        name: The group's name.
        width: Its number of units, masked ones included.
        live: False for the units that are already masked, [units].
        rng: Depends on the seed, the group and how many units are masked.
    """

    def __init__(self, statistics: Statistics, group: Group) -> None:
        self._statistics, self._group = statistics, group
        self._structure = statistics.structure
        self.name, self.width = group.name, group.width
        self.live = statistics.keep[group.ids].copy()
        position = self._structure.groups.index(group)
        masked = int((~statistics.keep).sum())
        self.rng = np.random.default_rng([statistics.seed, position, masked])

    @property
    def mean(self) -> np.ndarray:
        """The mean activation, [units]."""
        return self._statistics.moments[self._group].mean.mean(axis=0)

    @property
    def variance(self) -> np.ndarray:
        """The variance of the activation, [units]."""
        return self._statistics.moments[self._group].variance.mean(axis=0)

    @property
    def l2norm(self) -> np.ndarray:
        """The mean squared activation, [units]."""
        return self._statistics.moments[self._group].l2norm.mean(axis=0)

    @property
    def taylor(self) -> Taylor:
        """The first-order terms `rs`, `abs_rs`, `mrs`, `abs_mrs` and `squared_rs`."""
        return self._statistics.taylor[self._group]

    @property
    def gate_gradients(self) -> np.ndarray:
        """The mean squared gradient at a gate before the nonlinearity, [units]."""
        return self._statistics.gate_gradients[self._group]

    @property
    def loss_changes(self) -> np.ndarray:
        """The measured change in the mean loss, if one unit is removed, [units]."""
        return self._statistics.loss_changes(self._group).copy()

    def activations(self) -> Iterator[np.ndarray]:
        """The activations, to fold over: arrays [examples, *positions, units].

        Each is one tensor's, for one chunk of the examples. A padded sequence comes
        on its own, without its padding.
        """
        return self._statistics.stream.of(self._group)

    @property
    def kernels(self) -> list[np.ndarray]:
        """The incoming weights in each producer, [inputs, units] each."""
        structure = self._structure
        return [
            _by_unit(
                kernel, axis, structure.weights[id(kernel)].axes[axis], self._group
            ).T
            for kernel, axis in structure.producer_kernels(self._group)
        ]

    @property
    def outgoing(self) -> np.ndarray:
        """The weights that read each unit, in all consumers, [units, outputs]."""
        linears = map(self._structure.linear, self._structure.consumers[self._group])
        distinct = {id(x.kernel.variable): x for x in linears}.values()
        rows = [_by_unit(x.kernel.value, -2, x.inputs, self._group) for x in distinct]
        return np.concatenate(rows, axis=1)

    @property
    def norm_scales(self) -> list[np.ndarray]:
        """The gamma of each batch norm that the units pass, [units, places] each."""
        structure = self._structure
        norms = (facts.norm for facts in structure.facts.values() if facts.norm)
        weights = {
            id(n.gamma): structure.weights[id(n.gamma)]
            for n in norms
            if n.gamma is not None
        }
        return [
            _by_unit(weight.variable, 0, weight.axes[0], self._group)
            for weight in weights.values()
            if self._group.holds(np.asarray(weight.axes[0])).any()
        ]

    @property
    def curve(self) -> obs.Curve:
        """The best order for a refit, and the error that is left at each step."""
        return obs.curve(self._statistics, self._group)


def _by_unit(kernel: Any, axis: int, ids: Any, group: Group) -> np.ndarray:
    """A kernel as [units, weights]."""
    values = np.moveaxis(keras.ops.convert_to_numpy(kernel), axis, 0)
    return values[group.places(ids)].reshape(group.width, -1)
