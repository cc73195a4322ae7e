"""The exact cut: a narrower copy of a model, which checks itself."""

from collections.abc import Collection

from unitprune.graph import check, groups, rebuild, tolerance, trace
from unitprune.graph.examples import Examples
from unitprune.graph.steps import Node
from unitprune.graph.structure import Keep, Structure


def copy(structure: Structure, keep: Keep | None = None) -> Structure:
    """An unchecked, uncompiled copy with no masks, and by default all the units."""
    model = rebuild.rebuild(structure, structure.keep_all() if keep is None else keep)
    return groups.find_groups(trace.trace_like(model, structure.network))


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
    narrow = groups.find_groups(trace.trace_like(model, network))
    check.check(structure, narrow, keep, tolerance.probe(network, examples))
    return narrow
