"""The exact cut: an edited copy of a model, which checks itself."""

from collections.abc import Mapping

import numpy as np

from unitprune.graph.execution import tolerance
from unitprune.graph.execution.network import Network
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.structure import Structure
from unitprune.graph.surgery import rebuild, verify
from unitprune.graph.surgery.edits import Edits
from unitprune.graph.surgery.rebuilt import Rebuilt
from unitprune.graph.surgery.splits import Factors
from unitprune.inputs.examples import Examples


def copy(structure: Structure) -> Structure:
    """An unchecked, uncompiled copy with no masks."""
    return rebuild.rebuild(structure).structure


def shrink(
    structure: Structure,
    edits: Edits,
    examples: Examples | None = None,
    factors: Mapping[Node, Factors] | None = None,
) -> Rebuilt:
    """Makes a new, uncompiled model with the edits, and no repair.

    Args:
        structure: The model's structure. The model is left untouched.
        edits: What changes.
        examples: Data for the check, in place of random values.
        factors: As for `rebuild`.

    Raises:
        ShrinkError: The result could not be shown to match the original.
    """
    network = structure.network
    rebuilt = rebuild.rebuild(structure, edits, factors=factors)
    probe = tolerance.probe(network, examples)
    try:
        verify.check(rebuilt, probe)
    except Exception:  # A user's layer can raise anything.
        if examples is None:
            _require_runs(network, probe)
        raise
    return rebuilt


def _require_runs(network: Network, made_up: list[np.ndarray]) -> None:
    try:
        network.predict(made_up)
    except Exception as error:
        raise verify.ShrinkError(
            f"Cannot check the narrow model: {network.model.name!r} does not run on "
            "made-up inputs. Pass `data=` with a few real examples."
        ) from error
