"""What a pruning schedule masks: blocks of one weight, or the units of a group."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import keras
import numpy as np

from unitprune.graph.groups.structure import Group
from unitprune.methods import masks
from unitprune.recipes.runtime import layouts
from unitprune.recipes.runtime.layouts import Layout
from unitprune.recipes.runtime.patterns import Blocks, Pattern
from unitprune.recipes.runtime.selectors import Parameter


def values(parameter: Parameter) -> np.ndarray:
    """A parameter's weights. Those that are NaN count as the largest."""
    x = keras.ops.convert_to_numpy(parameter.variable)
    if x.dtype != np.float64:
        x = x.astype(np.float32, copy=False)
    return np.where(np.isnan(x), np.inf, x) if np.isnan(x).any() else x


def require_maskable(parameter: Parameter) -> None:
    """Refuses a weight whose zeros would not be zeros of what its layer computes."""
    variable = parameter.variable
    if "float" not in variable.dtype:
        raise ValueError(f"{parameter.name} is quantised, so it cannot be pruned.")
    if getattr(parameter.layers[-1], "lora_enabled", False) and variable.name != "bias":
        raise ValueError(
            f"{parameter.name} is in a layer with LoRA, which adds a dense update to "
            "its kernel, so no mask can make that sparse. Leave the layer out, or "
            "merge the update first: `save_weights`, then `load_weights` into the "
            "model built without LoRA."
        )


@dataclasses.dataclass(eq=False)
class Target:
    """Weights whose blocks are ranked by their summed scores, and share one mask.

    Attributes:
        blocks: The weights that are scored, each with its division into blocks.
        pattern: The mask type.
        final: The sparsity that the recipe ends with.
        groups: The engine's groups that are masked, whole, for them.
        ungrouped: Those of the weights that are masked without a group.
        masked: True for the blocks that this target has masked.
    """

    blocks: dict[Parameter, Blocks]
    pattern: Pattern
    final: float
    groups: list[Group] = dataclasses.field(default_factory=list)
    ungrouped: list[Parameter] = dataclasses.field(default_factory=list)
    masked: np.ndarray = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.masked = np.zeros(next(iter(self.blocks.values())).count, bool)

    @property
    def parameters(self) -> list[Parameter]:
        """The weights that are scored."""
        return list(self.blocks)

    def magnitudes(self) -> np.ndarray:
        """The blocks' scores by the size of their weights."""
        first, *rest = (x.scores(values(p)) for p, x in self.blocks.items())
        return sum(rest, first)

    def fits(self, masked: np.ndarray) -> bool:
        """Whether a stored mask is of these blocks, to judge by the weights' zeros."""
        if masked.shape != self.masked.shape:
            return False
        return (
            self.pattern.mask_type == "unstructured"
            or not self.magnitudes()[masked].any()
        )


def ungrouped_targets(
    chosen: Mapping[Parameter, float],
    pattern: Pattern,
    named: Collection[Parameter] = (),
) -> list[Target]:
    """A target for each parameter, with its final sparsity.

    `channel` passes over what reads no channel, such as a bias, unless it is `named`.
    """
    found = []
    for parameter, final in chosen.items():
        require_maskable(parameter)
        if pattern.mask_type == "unstructured":
            layout = Layout.flat(parameter.variable.shape)
        else:
            layout = layouts.find(parameter)
        if pattern.mask_type != "channel" or layout.channels or parameter in named:
            blocks = {parameter: pattern.blocks(parameter.name, layout)}
            found.append(Target(blocks, pattern, final, ungrouped=[parameter]))
    return found


def joined(
    targets: list[Target], sharing: Sequence[Collection[Parameter]]
) -> list[Target]:
    """Merges the targets of each list of parameters that share one mask."""
    for together in sharing:
        parts = [t for t in targets if set(t.parameters) & set(together)]
        blocks = {p: x for target in parts for p, x in target.blocks.items()}
        names, sizes = ", ".join(p.name for p in blocks), {len(t.masked) for t in parts}
        if len(sizes) > 1:
            raise ValueError(
                f"{names} cannot share a mask: their widths differ ({sorted(sizes)})."
            )
        if len(blocks) < sum(len(target.blocks) for target in parts):
            raise ValueError(
                f"{names} cannot share a mask: the units of one are in several groups."
            )
        merged = Target(
            blocks,
            parts[0].pattern,
            max(t.final for t in parts),
            [g for t in parts for g in t.groups],
            [p for t in parts for p in t.ungrouped],
        )
        targets = [*(t for t in targets if t not in parts), merged]
    return targets


def mask_of(parameter: Parameter) -> masks.Mask:
    """The mask that has been prepared for a parameter."""
    return parameter.variable.constraint
