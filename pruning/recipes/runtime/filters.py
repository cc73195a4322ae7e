"""The targets of `filter` masks, which follow the engine's groups."""

import collections
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.structure import Group, Keep, Structure
from unitprune.recipes.runtime import layouts, targets
from unitprune.recipes.runtime.patterns import Blocks, Pattern, UnitSlices
from unitprune.recipes.runtime.selectors import Parameter
from unitprune.recipes.runtime.targets import Target

_FILTER = Pattern("filter")


class _Production(NamedTuple):
    """A kernel makes the units of a group, in one call of its layer."""

    parameter: Parameter
    group: Group
    node: Node
    slices: UnitSlices


def producers(structure: Structure, among: Sequence[Parameter]) -> list[Parameter]:
    """The kernels that make units which can be removed, whatever their layer."""
    return [x.parameter for x in _productions(structure, among) if x.group.maskable]


def filter_targets(
    structure: Structure,
    chosen: Mapping[Parameter, float],
    named: Collection[Parameter],
) -> list[Target]:
    """Targets whose masks let the model be shrunk, as far as its groups allow.

    The filters of a layer whose units are locked are only zeroed. Those on the
    model's outputs and inputs stay, unless they are `named` or nothing else is chosen.
    """
    for parameter in chosen:
        targets.require_maskable(parameter)
    found = _targets(structure, chosen, named)
    return found or _targets(structure, chosen, chosen)


def _targets(
    structure: Structure,
    chosen: Mapping[Parameter, float],
    named: Collection[Parameter],
) -> list[Target]:
    productions, at_ends = (
        list(_productions(structure, chosen)),
        _inputs_and_outputs(structure),
    )
    removable: dict[Group, dict[Parameter, Blocks]] = collections.defaultdict(dict)
    zeroed: dict[object, dict[Parameter, Blocks]] = collections.defaultdict(dict)
    for parameter, group, node, slices in productions:
        if group.maskable:
            removable[group][parameter] = slices
        elif parameter in named or not at_ends[group.ids].all():
            zeroed[group, node][parameter] = slices
    # Coupled layers lose the same units, so the highest sparsity among them counts.
    found = [
        Target(blocks, _FILTER, max(chosen[p] for p in blocks), [group])
        for group, blocks in removable.items()
    ]
    ungrouped = [
        Target(blocks, _FILTER, max(chosen[p] for p in blocks), ungrouped=list(blocks))
        for blocks in zeroed.values()
    ]
    masked = ~structure.keep_all()
    for group in removable:
        masked[group.ids] = True
    # A layer's other kernels, such as a separable convolution's first, go with it.
    layers = {each.node.layer for each in productions}
    in_producers = {id(w) for x in layers for w in x.weights if w.name != "bias"}
    for parameter, final in chosen.items():
        weight = structure.weights.get(id(parameter.variable))
        ids = weight.carrier if weight else None
        exempt = masked if parameter in named else masked | at_ends
        covered = ids is not None and exempt[ids].all()
        if not covered and id(parameter.variable) not in in_producers:
            ungrouped += targets.ungrouped_targets({parameter: final}, _FILTER)
    places = {parameter: place for place, parameter in enumerate(chosen)}
    return found + sorted(ungrouped, key=lambda target: places[target.parameters[0]])


def _productions(
    structure: Structure, among: Collection[Parameter]
) -> Iterator[_Production]:
    """Each of these parameters, with each group whose units it makes."""
    made = collections.defaultdict(list)
    for group in structure.groups:
        for variable, axis in structure.producer_kernels(group):
            made[id(variable)].append((group, axis))
    nodes = {
        id(variable): node
        for node in structure.network.nodes
        for variable in structure.facts[node].variables
    }
    for parameter in among:
        key, shape = id(parameter.variable), tuple(parameter.variable.shape)
        for group, axis in made[key]:
            axes = structure.weights[key].axes
            if sum(ids is not None and group.holds(ids).any() for ids in axes) > 1:
                # In a residual stream, a kernel has the group on its inputs too.
                order = layouts.find(parameter).order
                axis = [each for each in order if axes[each] is not None][-1]
            ids = np.asarray(axes[axis])
            units = np.where(group.holds(ids), ids - group.start, group.width)
            slices = UnitSlices(shape, axis, units, group.width)
            yield _Production(parameter, group, nodes[key], slices)


def _inputs_and_outputs(structure: Structure) -> Keep:
    """True for the model's outputs, and for channels that no layer makes."""
    at_ends = structure.keep_all()
    for group in structure.groups:
        at_ends[group.ids] = False
    for tensor in set(structure.network.outputs) & set(structure.units):
        at_ends[structure.units[tensor].ids] = True
    return at_ends
