"""Joins the unit ids that rules have tied, and sorts the units into groups."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from unitprune.graph.groups.facts import UnitTable
from unitprune.graph.groups.linear import Ids


def number_units(table: UnitTable) -> tuple[np.ndarray, np.ndarray]:
    """Gives tied ids one number, and each group consecutive numbers.

    Units are in one group if each tensor and weight has them equally often. So a
    slice, or a sum with a concatenation, divides a layer's units into several.

    Returns:
        The new number of each declared id, and each group's first number followed
        by the count of units.
    """
    unit = _lowest_tied_ids(table)
    # A unit's hash is the sum of one random number for each array that holds it.
    rng = np.random.default_rng(0)
    hashes = np.zeros(table.count, np.uint64)
    for ids in {id(ids): ids for ids in _declared_arrays(table)}.values():
        np.add.at(hashes, unit[ids], rng.integers(2**63, dtype=np.uint64))
    _, firsts, group = np.unique(hashes[unit], return_index=True, return_inverse=True)
    # Sorted by the group's lowest id, and then by the unit's.
    keys, numbers = np.unique(firsts[group] * table.count + unit, return_inverse=True)
    _, starts = np.unique(keys // max(1, table.count), return_index=True)
    return numbers, np.append(starts, len(keys))


def _lowest_tied_ids(table: UnitTable) -> np.ndarray:
    """For each id, the lowest one in its connected component of the ties."""
    ends = np.concatenate([np.empty((2, 0), int), *map(np.stack, table.ties)], axis=1)
    edges = scipy.sparse.coo_array(
        (np.ones(ends.shape[1], bool), tuple(ends)), shape=(table.count, table.count)
    )
    _, labels = scipy.sparse.csgraph.connected_components(edges, directed=False)
    return np.unique(labels, return_index=True)[1][labels]


def _declared_arrays(table: UnitTable) -> Iterator[Ids]:
    for facts in table.facts.values():
        yield from facts.made
    for units in table.units.values():
        yield units.ids
    for weight in table.weights.values():
        yield from (ids for ids in weight.axes if ids is not None)
    for ids, _ in table.locks:
        yield ids
