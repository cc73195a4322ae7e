"""The order in which a group's units go, and the error left after each one.

This is the Optimal Brain Surgeon (Hassibi and Stork 1993) for whole units, as in
ZipLM (Kurtic et al. 2023) and OSSCAR (Meng et al. 2024): the cheapest unit goes,
the others take over what they can predict of it, and all are scored again.
"""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import scipy.linalg

from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.structure import Group, Structure
from unitprune.methods.statistics.cache import Statistics
from unitprune.methods.statistics.covariance import Covariance
from unitprune.utils import blas

_ROUNDS = 32


@dataclasses.dataclass(frozen=True)
class Curve:
    """A group's units in the order in which they go.

    Attributes:
        order: [units].
        errors: The error after the first k have gone, for k from 0, [units + 1].
    """

    order: np.ndarray
    errors: np.ndarray


class _Problem:
    """One consumer: `inverse` is P, the inverse of its damped covariance.

    Removing the columns c costs tr(W[c]ᵀ P[c,c]⁻¹ W[c]). P is never rewritten:
    it is `inverse - factors.T @ factors`, of which only needed rows are formed.

    Args:
        inverse: [columns, columns], with each unit's columns next to each other.
        weights: [units, columns of a unit, outputs].
    """

    def __init__(self, inverse: np.ndarray, weights: np.ndarray) -> None:
        self.inverse, self.weights = inverse, weights
        units, self.size, _ = weights.shape
        index = np.arange(units)
        self.blocks = inverse.reshape(units, self.size, units, self.size)[
            index, :, index
        ]
        self._factors, self._used = np.empty_like(inverse), 0

    def costs(self, units: np.ndarray) -> np.ndarray:
        """What each of these units would cost, if it went next."""
        weights = self.weights[units]
        grams = weights @ weights.transpose(0, 2, 1)
        return np.trace(np.linalg.solve(self.blocks[units], grams), axis1=1, axis2=2)

    def _columns(self, units: np.ndarray) -> np.ndarray:
        return (units[:, None] * self.size + np.arange(self.size)).ravel()

    def part(self, units: np.ndarray) -> "_Problem":
        """The same problem, if only these units may go."""
        columns = self._columns(units)
        factors = self._factors[: self._used].take(columns, axis=1)
        inverse = self.inverse[np.ix_(columns, columns)] - factors.T @ factors
        return _Problem(inverse.astype(np.float64), self.weights[units])

    def remove(self, units: np.ndarray) -> None:
        """Removes units, and lets the others take over."""
        columns, earlier = self._columns(units), self._factors[: self._used]
        rows = self.inverse[columns] - earlier.take(columns, axis=1).T @ earlier
        whiten = np.linalg.inv(np.linalg.cholesky(rows[:, columns]))
        factors = whiten @ rows
        flat = self.weights.reshape(len(self.inverse), -1)
        flat -= factors.T.astype(flat.dtype) @ (whiten @ flat[columns]).astype(
            flat.dtype
        )
        by_unit = factors.T.reshape(len(self.blocks), self.size, -1)
        self.blocks -= by_unit @ by_unit.transpose(0, 2, 1)
        self._factors[self._used : self._used + len(columns)] = factors
        self._used += len(columns)


def _problem(group: Group, covariance: Covariance, weights: np.ndarray) -> _Problem:
    ids = covariance.folded.ids
    own = np.flatnonzero(group.holds(ids))
    own = own[np.argsort(ids[own], kind="stable")]
    damped = covariance.damped(np.concatenate([own, np.flatnonzero(~group.holds(ids))]))
    with warnings.catch_warnings():
        # Columns of very different sizes look ill-conditioned, but each has its ridge.
        warnings.simplefilter("ignore", scipy.linalg.LinAlgWarning)
        inverse = scipy.linalg.inv(
            damped.T, overwrite_a=True, check_finite=False, assume_a="pos"
        ).T
    weights = weights[own]
    if weights.shape[1] > 2 * len(own):
        # Costs depend on the weights only through this product.
        values, vectors = np.linalg.eigh((weights @ weights.T).astype(np.float64))
        weights = vectors * np.sqrt(np.maximum(values, 0))
    return _Problem(
        np.ascontiguousarray(inverse[: len(own), : len(own)]),
        np.ascontiguousarray(weights).reshape(group.width, -1, weights.shape[1]),
    )


def curve(
    statistics: Statistics, group: Group, order: np.ndarray | None = None
) -> Curve:
    """The error after a refit, as units go in `order` or else in the best one."""
    masked = np.flatnonzero(~statistics.keep[group.ids])
    first = masked if order is None else np.concatenate([masked, order])
    structure, covariances = statistics.structure, statistics.covariances
    sensitivities = statistics.sensitivities
    columns = max(len(covariances[node].mean) for node in structure.consumers[group])
    with blas.threads_for(columns):
        return eliminate(structure, group, covariances, sensitivities, first)


def eliminate(
    structure: Structure,
    group: Group,
    covariances: Mapping[Node, Covariance],
    sensitivities: Mapping[Node, np.ndarray],
    first: Sequence[int] | np.ndarray = (),
) -> Curve:
    """Removes a group's units one by one, each time the cheapest.

    Args:
        structure: The model's structure.
        group: The group.
        covariances: Of its consumers.
        sensitivities: Of its consumers.
        first: Units that go first, in this order, whatever they cost.
    """
    problems, diagonal_costs = [], np.zeros(group.width)
    for node in structure.consumers[group]:
        covariance, folded = covariances[node], covariances[node].folded
        matrix, root = folded.design_matrix.matrix(), sensitivities[node]
        weights = folded.fold(matrix @ root if root.ndim == 2 else matrix * root)
        if covariance.matrix.ndim == 2:
            problems.append(_problem(group, covariance, weights))
        else:
            own = group.holds(folded.ids)
            costs = covariance.variance * np.square(weights).sum(axis=1)
            np.add.at(diagonal_costs, folded.ids[own] - group.start, costs[own])
    order, removal_costs = _greedy(problems, diagonal_costs, np.asarray(first, int))
    return Curve(
        np.array(order), np.concatenate([[0], np.cumsum(np.maximum(removal_costs, 0))])
    )


def _greedy(
    problems: list[_Problem], diagonal_costs: np.ndarray, first: np.ndarray
) -> tuple[list[int], list[float]]:
    """Goes in rounds: exactly among a few cheap candidates, then in one update.

    `diagonal_costs` are the units' costs in consumers that cannot be refitted. They
    stay the same as others go.
    """
    live, step = (
        np.ones(len(diagonal_costs), bool),
        math.ceil(len(diagonal_costs) / _ROUNDS),
    )
    order: list[int] = []
    removal_costs: list[float] = []
    while live.any():
        units = first[len(order) : len(order) + step]
        forced = len(units) > 0
        if not forced:
            units = np.flatnonzero(live)[::-1]
            costs = diagonal_costs[units] + sum(
                problem.costs(units) for problem in problems
            )
            units = units[np.argsort(costs, kind="stable")[: 2 * step]]
        parts = [problem.part(units) for problem in problems]
        waiting, count = list(range(len(units))), min(step, len(units))
        for left in range(count - 1, -1, -1):
            among = np.array(waiting[:1] if forced else waiting)
            costs = diagonal_costs[units[among]] + sum(
                part.costs(among) for part in parts
            )
            place = waiting.pop(int(np.argmin(costs)))
            order.append(int(units[place]))
            removal_costs.append(float(costs.min()))
            for part in parts if left else ():
                part.remove(np.array([place]))
        live[order[-count:]] = False
        for problem in problems if live.any() else ():
            problem.remove(np.array(order[-count:]))
    return order, removal_costs
