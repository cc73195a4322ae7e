"""What a pruning schedule masks: blocks of one weight, or the units of a group."""

import dataclasses
from collections.abc import Sequence

import keras
import numpy as np

from unitprune.graph.structure import Group, Structure
from unitprune.methods import masks
from unitprune.recipes.patterns import Pattern
from unitprune.recipes.selectors import Parameter


def values(parameter: Parameter) -> np.ndarray:
    """A parameter's weights. Those that are NaN count as the largest."""
    x = keras.ops.convert_to_numpy(parameter.variable)
    if x.dtype != np.float64:
        x = x.astype(np.float32, copy=False)
    return np.where(np.isnan(x), np.inf, x) if np.isnan(x).any() else x


@dataclasses.dataclass(eq=False)
class Target:
    """Weights whose blocks are ranked by their summed scores, and share one mask.

    Attributes:
        parameters: The weights that are scored.
        pattern: Their blocks.
        final: The sparsity that the recipe ends with.
        groups: The engine's groups that are masked, whole, for them.
        loose: Those of the `parameters` that are masked on their own.
        gone: True for the blocks that this target has masked.
    """

    parameters: list[Parameter]
    pattern: Pattern
    final: float
    groups: list[Group] = dataclasses.field(default_factory=list)
    loose: list[Parameter] = dataclasses.field(default_factory=list)
    gone: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, bool))

    def __post_init__(self) -> None:
        for each in self.parameters:
            if "float" not in each.variable.dtype:
                raise ValueError(f"{each.name} is quantised, so it cannot be pruned.")
            self.pattern.check_shape(each.name, tuple(each.variable.shape))
        sizes = {len(self.pattern.scores(values(each))) for each in self.parameters}
        if len(sizes) > 1:
            raise ValueError(
                f"{', '.join(each.name for each in self.parameters)} cannot share a "
                f"mask: their widths differ ({sorted(sizes)})."
            )
        self.gone = np.zeros(sizes.pop(), bool)

    def magnitudes(self) -> np.ndarray:
        """The blocks' scores by the size of their weights."""
        first, *rest = (self.pattern.scores(values(each)) for each in self.parameters)
        return sum(rest, first)


def loose_targets(chosen: dict[Parameter, float], pattern: Pattern) -> list[Target]:
    """A target for each parameter, with its final sparsity."""
    return [Target([p], pattern, final, loose=[p]) for p, final in chosen.items()]


def filter_targets(
    structure: Structure, chosen: dict[Parameter, float], named: Sequence[str]
) -> list[Target]:
    """Targets that follow the engine's groups, so that the model can be shrunk.

    The filters of a layer whose units are locked are only zeroed. Those of the
    model's outputs stay, unless `named` has the layer or nothing else is chosen.
    """
    made = {
        id(variable): group
        for group in structure.groups
        for variable, _ in structure.producer_kernels(group)
    }
    exposed = ~structure.keep_all()
    for tensor in set(structure.network.outputs) & set(structure.units):
        exposed[structure.units[tensor].ids] = True
    pattern, by_group, alone = Pattern("filter"), dict[Group, list[Parameter]](), {}
    for parameter in chosen:
        group = made.get(id(parameter.variable))
        if group and group.maskable and _has_a_filter_each(structure, parameter, group):
            by_group.setdefault(group, []).append(parameter)
    spared = exposed.copy()
    for group in by_group:
        spared[group.ids] = True
    for parameter, final in chosen.items():
        weight = structure.weights.get(id(parameter.variable))
        ids = weight.carrier if weight else None
        covered = ids is not None and spared[ids].all()
        if not covered or (exposed[ids].all() and parameter.aliases & set(named)):
            alone[parameter] = final
    # Coupled layers lose the same units, so the highest sparsity among them counts.
    targets = [
        Target(members, pattern, max(map(chosen.__getitem__, members)), [group])
        for group, members in by_group.items()
    ]
    return [*targets, *loose_targets(alone, pattern)] or loose_targets(chosen, pattern)


def _has_a_filter_each(
    structure: Structure, parameter: Parameter, group: Group
) -> bool:
    ids = structure.weights[id(parameter.variable)].axes[-1]
    return ids is not None and np.array_equal(ids - group.start, range(group.width))


def joined(
    targets: list[Target], sharing: Sequence[Sequence[Parameter]]
) -> list[Target]:
    """Merges the targets of each list of parameters that share one mask."""
    for together in sharing:
        parts = [t for t in targets if set(t.parameters) & set(together)]
        if parts:
            merged = Target(
                [p for t in parts for p in t.parameters],
                parts[0].pattern,
                max(t.final for t in parts),
                [g for t in parts for g in t.groups],
                [p for t in parts for p in t.loose],
            )
            targets = [*(t for t in targets if t not in parts), merged]
    return targets


def mask_of(parameter: Parameter) -> masks.Mask:
    """The mask that has been prepared for a parameter."""
    return parameter.variable.constraint
