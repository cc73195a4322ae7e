"""The exact cut: a narrower copy of a model, which checks itself."""

from collections.abc import Collection

import numpy as np

from unitprune.graph.execution import tolerance
from unitprune.graph.execution.network import Network
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups import discovery
from unitprune.graph.groups.structure import Keep, Structure
from unitprune.graph.surgery import rebuild, verify
from unitprune.graph.tracing import tracer
from unitprune.inputs.examples import Examples


def copy(structure: Structure, keep: Keep | None = None) -> Structure:
    """An unchecked, uncompiled copy with no masks, and by default all the units."""
    model = rebuild.rebuild(structure, structure.keep_all() if keep is None else keep)
    return discovery.find_groups(tracer.trace_like(model, structure.network))


def shrink(
    structure: Structure,
    keep: Keep,
    examples: Examples | None = None,
    add_biases: Collection[Node] = (),
) -> Structure:
    """Makes a new, uncompiled model with only the units in `keep`.

    Args:
        structure: The model's structure. The model is left untouched.
        keep: The units that stay.
        examples: Data for the check, in place of random values.
        add_biases: Layers that get a bias of zeros.

    Returns:
        The new model's structure.

    Raises:
        ShrinkError: The result could not be shown to match the original.
    """
    network = structure.network
    model = rebuild.rebuild(structure, keep, add_biases)
    narrow = discovery.find_groups(tracer.trace_like(model, network))
    probe = tolerance.probe(network, examples)
    try:
        verify.check(structure, narrow, keep, probe)
    except Exception:  # A user's layer can raise anything.
        if examples is None:
            _require_runs(network, probe)
        raise
    return narrow


def _require_runs(network: Network, made_up: list[np.ndarray]) -> None:
    try:
        network.predict(made_up)
    except Exception as error:
        raise verify.ShrinkError(
            f"Cannot check the narrow model: {network.model.name!r} does not run on "
            "made-up inputs. Pass `data=` with a few real examples."
        ) from error
