"""The two ways to make an edit with its repair: in a rebuilt copy, or by masks."""

import dataclasses
from collections.abc import Mapping

import keras
import numpy as np

from unitprune.backend import optimizer_slots
from unitprune.backend.tensors import to_numpy
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.structure import Keep, Structure
from unitprune.graph.surgery import copying, shrink
from unitprune.graph.surgery.edits import Edits
from unitprune.graph.surgery.rebuilt import Rebuilt
from unitprune.graph.surgery.splits import Factors, Split
from unitprune.inputs.examples import Examples
from unitprune.methods import masks
from unitprune.methods.repair import biases, layerwise_refit, local_refit
from unitprune.methods.repair.registry import REPAIRS, Repair
from unitprune.methods.scoring import low_rank
from unitprune.methods.scoring.low_rank import Spectrum
from unitprune.methods.statistics.cache import Statistics


def rebuild_and_repair(
    statistics: Statistics,
    edits: Edits,
    repair_name: str,
    sample: Examples,
    spectra: Mapping[Node, Spectrum] | None = None,
) -> Rebuilt:
    """A new model with the edits, checked first and then repaired.

    Args:
        statistics: Of the model, which is left untouched.
        edits: What changes.
        repair_name: A registered repair.
        sample: The examples for the check, and for a refit of all layers.
        spectra: Those of whole layers that are known already.
    """
    structure, method, keep = statistics.structure, REPAIRS[repair_name], edits.keep
    edits = _without_needless_splits(structure, edits)
    if method.refits_layers:
        repair = local_refit.prefit(statistics, edits)
    else:
        repair = method.compute(statistics, keep)
    factors, shifts = {}, dict(repair.shifts)
    for node in edits.ranks:
        kernel = repair.kernels.get(node, structure.linear(node).kernel.numpy())
        factors[node] = _factors(statistics, edits, node, kernel, spectra or {})
        if repair_name != "none":
            shifts[node] = shifts.get(node, 0) + _lost_mean(
                statistics, keep, node, kernel, factors[node]
            )
    rebuilt = shrink.shrink(structure, edits, sample, factors)
    for variable, value in _new_values(structure, Repair(repair.kernels, shifts), keep):
        # A split layer's kernel has no copy, nor has any weight of a dropped block.
        if (copy := rebuilt.variables.get(id(variable))) is not None:
            copy.assign(copying.narrowed(structure, keep, variable, value))
    if method.refits_layers:
        layerwise_refit.refit_model(rebuilt, sample, statistics.seed)
    return rebuilt


def _without_needless_splits(structure: Structure, edits: Edits) -> Edits:
    """Leaves whole a layer that is too narrow, after its cuts, to have its rank."""
    ranks = {
        node: rank
        for node, rank in edits.ranks.items()
        if rank <= Split(structure, node).highest_rank(edits.keep)
    }
    return dataclasses.replace(edits, ranks=ranks)


def _factors(
    statistics: Statistics,
    edits: Edits,
    node: Node,
    kernel: np.ndarray,
    spectra: Mapping[Node, Spectrum],
) -> Factors:
    structure, keep = statistics.structure, edits.keep
    rows, columns = Split(structure, node).kept(keep)
    if node in spectra and rows.all() and columns.all():
        return spectra[node].factors.truncated(edits.ranks[node])
    centred = biases.takes_shift(structure, node)
    found = low_rank.spectrum(statistics, node, kernel, keep, centred)
    return found.factors.truncated(edits.ranks[node])


def _lost_mean(
    statistics: Statistics, keep: Keep, node: Node, kernel: np.ndarray, factors: Factors
) -> np.ndarray:
    """The mean of what a split leaves out of the kept part of a kernel."""
    structure = statistics.structure
    kept = kernel * keep[structure.linear(node).inputs][:, None]
    lost = (kept - Split(structure, node).kernel(factors)).astype(kernel.dtype)
    return low_rank.mean_shift(statistics.covariances[node], lost)


def mask_and_repair(structure: Structure, keep: Keep, repair: Repair | None) -> None:
    """Repairs a model in place, and masks exactly the units that `keep` leaves out.

    The repair also reaches the moving averages of the model's optimizer.
    """
    model = structure.model
    slots = optimizer_slots.Slots(model.optimizer if model.compiled else None)
    for variable, value in _new_values(structure, repair, keep) if repair else ():
        if (average := slots.average(variable)) is not None:
            average.assign_add(value - to_numpy(variable.value))
        variable.assign(value)
    masks.assign(structure, keep)


def _new_values(
    structure: Structure, repair: Repair, keep: Keep
) -> list[tuple[keras.Variable, np.ndarray]]:
    """The variables that a repair changes, each with its new value."""
    views = ((structure.linear(n).kernel, k) for n, k in repair.kernels.items())
    values = {
        id(view.variable): view.stored(kernel)
        for view, kernel in views
        if id(view.variable) in structure.weights  # A dot product has no weights.
    }
    for node, shift in repair.shifts.items():
        for variable, change in biases.variable_changes(
            structure, node, shift[None], keep
        ):
            before = values.get(id(variable), to_numpy(variable.value))
            values[id(variable)] = before + change.astype(variable.dtype)
    return [(structure.weights[key].variable, value) for key, value in values.items()]
