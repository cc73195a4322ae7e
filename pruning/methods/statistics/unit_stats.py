"""What a scorer may know about a group, measured only when it asks."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.structure import Group, Keep
from unitprune.methods import masks
from unitprune.methods.repair import local_refit, mean
from unitprune.methods.scoring import obs
from unitprune.methods.statistics import covariance
from unitprune.methods.statistics.activations import Collector, Moments, Taylor
from unitprune.utils import blas


class Statistics:
    """The statistics of some groups, for weights that do not change meanwhile.

    One pass over the data serves all the groups.
    """

    def __init__(
        self, collector: Collector, groups: Sequence[Group], seed: int
    ) -> None:
        self.collector, self.seed = collector, seed
        self.groups = list(dict.fromkeys(groups))
        self.keep = masks.current(collector.structure)

    @functools.cached_property
    def moments(self) -> dict[Group, Moments]:
        """Each group's activation moments."""
        return self.collector.moments(self.groups)

    @functools.cached_property
    def taylor(self) -> dict[Group, Taylor]:
        """Each group's Taylor terms."""
        return self.collector.taylor(self.moments)

    @functools.cached_property
    def covariances(self) -> dict[Node, covariance.Covariance]:
        """The covariance of what each consumer reads."""
        structure = self.collector.structure
        nodes = structure.consumers_of(self.groups)
        return covariance.covariances(structure, self.collector.examples, nodes)

    @functools.cached_property
    def sensitivities(self) -> dict[Node, np.ndarray]:
        """How much errors in each consumer's output matter."""
        collector = self.collector
        return covariance.sensitivities(
            collector.structure,
            collector.examples,
            self.covariances,
            collector.task.outputs,
        )

    def only(self, group: Group) -> "Statistics":
        """Statistics of one group, unless the covariances of all are there already."""
        if "covariances" in vars(self):
            return self
        return Statistics(self.collector, [group], self.seed)

    def curve(self, group: Group, order: np.ndarray | None = None) -> obs.Curve:
        """The error after a refit, as units go in `order` or else in the best one."""
        masked = np.flatnonzero(~self.keep[group.ids])
        first = masked if order is None else np.concatenate([masked, order])
        structure, known = (
            self.collector.structure,
            (self.covariances, self.sensitivities),
        )
        columns = max(len(known[0][node].mean) for node in structure.consumers[group])
        with blas.threads_for(columns):
            return obs.eliminate(structure, group, *known, first)

    def repair(self, name: str, keep: Keep) -> mean.Repair:
        """The repair of this name, for the live units that `keep` leaves out."""
        structure, removed = self.collector.structure, self.keep & ~keep
        cut = [group for group in self.groups if removed[group.ids].any()]
        if name == "none" or not cut:
            return mean.Repair({}, {})
        if name == "mean":
            return mean.mean_repair(
                structure, {g: self.moments[g].mean for g in cut}, keep
            )
        nodes = structure.consumers_of(cut)
        return local_refit.local_refit(
            {node: self.covariances[node] for node in nodes}, keep
        )

    def means(self) -> dict[Group, np.ndarray]:
        """Each group's mean activations, [taps, units]."""
        return {group: moments.mean for group, moments in self.moments.items()}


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
        self._structure = statistics.collector.structure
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
        return self._statistics.curve(self._group)


def _by_unit(kernel: Any, axis: int, ids: Any, group: Group) -> np.ndarray:
    """A kernel as [units, weights]."""
    values = np.moveaxis(keras.ops.convert_to_numpy(kernel), axis, 0)
    places = np.flatnonzero(group.holds(ids))
    places = places[np.argsort(ids[places], kind="stable")]
    return values[places].reshape(group.width, -1)
