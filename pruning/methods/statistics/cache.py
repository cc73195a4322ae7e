"""A model's statistics, each measured when it is first asked for."""

import functools
from collections.abc import Collection, Sequence

import numpy as np

from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.structure import Group
from unitprune.methods import masks
from unitprune.methods.statistics import ablation, covariance, gates, sensitivity
from unitprune.methods.statistics.activations import Collector, Moments, Taylor
from unitprune.methods.statistics.covariance import Covariance
from unitprune.methods.statistics.streams import ActivationStream


class Statistics:
    """The statistics of some groups, for weights that do not change meanwhile.

    One pass over the data serves all the groups.

    Args:
        collector: The model and the data.
        groups: The groups.
        seed: For whatever uses these statistics and draws random numbers.
        products: Layers to measure besides the groups' consumers.

    Attributes:
        keep: The units that were not masked at the start.
    """

    def __init__(
        self,
        collector: Collector,
        groups: Sequence[Group],
        seed: int,
        products: Collection[Node] = (),
    ) -> None:
        self.collector, self.structure, self.seed = collector, collector.structure, seed
        self.groups = list(dict.fromkeys(groups))
        self.keep = masks.current(self.structure)
        wanted = {*self.structure.consumers_of(self.groups), *products}
        self._products = [node for node in self.structure.every_node if node in wanted]
        self._covariances: dict[Node, Covariance] | None = None
        self._loss_changes: dict[Group, np.ndarray] = {}

    @functools.cached_property
    def moments(self) -> dict[Group, Moments]:
        """Each group's activation moments."""
        return self.collector.moments(self.groups)

    @functools.cached_property
    def taylor(self) -> dict[Group, Taylor]:
        """Each group's Taylor terms."""
        return self.collector.taylor(self.moments)

    @functools.cached_property
    def gate_gradients(self) -> dict[Group, np.ndarray]:
        """Each group's mean squared gradient at its gates."""
        return gates.squared_gradients(self.collector, self.groups)

    @functools.cached_property
    def stream(self) -> ActivationStream:
        """Gives the activations themselves."""
        return ActivationStream(self.structure, self.collector.examples)

    def loss_changes(self, group: Group) -> np.ndarray:
        """The change in the mean loss without each unit of a group."""
        if group not in self._loss_changes:
            # A unit that is masked, or zero on all the data, changes nothing.
            is_active = self.moments[group].l2norm.any(axis=0) & self.keep[group.ids]
            self._loss_changes[group] = ablation.loss_changes(
                self.collector, group, np.flatnonzero(is_active)
            )
        return self._loss_changes[group]

    @property
    def covariances(self) -> dict[Node, Covariance]:
        """The covariance of what each layer reads."""
        if self._covariances is None:
            self._covariances = covariance.covariances(
                self.structure, self.collector.examples, self._products
            )
        return self._covariances

    @functools.cached_property
    def sensitivities(self) -> dict[Node, np.ndarray]:
        """How much errors in each layer's output matter."""
        examples, task = self.collector.examples, self.collector.task
        return sensitivity.sensitivities(
            self.structure, examples, self.covariances, task.outputs
        )

    def only(self, group: Group) -> "Statistics":
        """Statistics of one group, unless the covariances of all are there already."""
        if self._covariances is not None:
            return self
        return Statistics(self.collector, [group], self.seed)

    def forget_covariances(self, but: Collection[Node]) -> None:
        """Frees the memory of the covariances that will not be asked for again."""
        if self._covariances is not None:
            self._covariances = {n: x for n, x in self._covariances.items() if n in but}

    def means(self) -> dict[Group, np.ndarray]:
        """Each group's mean activations, [taps, units]."""
        return {group: moments.mean for group, moments in self.moments.items()}
