"""An episode's steps: their features, their MACs, and the budget's constraint."""

import math
from collections.abc import Sequence

import numpy as np

from unitprune.amc.config import AmcConfig
from unitprune.graph.groups import costs
from unitprune.graph.groups.structure import Group, Keep, Structure
from unitprune.methods.allocation import cost_model
from unitprune.methods.allocation.decisions import Decision
from unitprune.methods.scoring import selection
from unitprune.methods.scoring.layer_choice import choose_layers

# The largest share of a group that the constraint counts on a later step to remove.
_MAX_LATER_ACTION = 0.9


def choose_groups(structure: Structure, layers: Sequence[str] | None) -> list[Group]:
    """The groups to visit, in the network's order."""
    if layers is not None:
        listed = choose_layers(structure, list(layers)).values()
        return [group for group in structure.groups if group in listed]
    free = [group for group in structure.groups if group.maskable and group.width > 1]
    if found := [group for group in free if not structure.is_residual(group)]:
        return found
    raise ValueError(
        f"Model {structure.model.name!r} has no units to prune outside its residual "
        "streams. List those as `layers`; `unitprune.analyze` shows what is locked."
    )


class EpisodeState:
    """The widths so far in an episode.

    Attributes:
        groups: The steps.
        full_macs: Of the original model.
        keep: The units that stay so far.
        step: The number of steps that are done.
    """

    def __init__(self, structure: Structure, config: AmcConfig) -> None:
        self._structure, self._group_size = structure, config.group_size
        self.groups = choose_groups(structure, config.layers)
        whole, nodes = structure.keep_all(), structure.network.nodes
        self._nodes = [n for n in nodes if costs.node_macs(structure, n, whole)]
        self._full = self._layer_macs(whole)
        self.full_macs = int(self._full.sum())
        # For each step, the layers whose MACs it shrinks.
        self._shrinks = np.array([self._shrunk_by(group) for group in self.groups])
        steps = [Decision(g.name, "width", np.array([g.width]), g) for g in self.groups]
        self._cost = cost_model.counted(structure, steps, "macs")
        self._widths = np.array([group.width for group in self.groups])
        self._features = self._scaled_features()
        self._budget = math.inf
        self._later_action = min(_MAX_LATER_ACTION, config.action_range[1])
        if config.target_density is not None:
            self._budget = math.floor(config.target_density * self.full_macs + 1e-6)
            self._later_action = self._later_action_for(config.target_density)
        self._constrains = config.protocol == "mac-constrained"
        self.reset()

    def reset(self) -> None:
        """Goes back to the first step."""
        self.keep, self.step = self._structure.keep_all(), 0
        self._macs, self._previous = self._full.copy(), 0.0

    @property
    def macs(self) -> int:
        """The model's MACs now."""
        return int(self._macs.sum())

    def densities(self) -> dict[str, float]:
        """The share of each layer's MACs that remains."""
        names = map(self._structure.network.name, self._nodes)
        return dict(zip(names, (self._macs / self._full).tolist(), strict=True))

    def observation(self) -> np.ndarray:
        """The 12 features. After the end, those of the last step."""
        step = min(self.step, len(self.groups) - 1)
        own = self._shrinks[step]
        rest = self._macs[(np.cumsum(own) > 0) & ~own].sum()
        progress = 1 - self.macs / self.full_macs, rest / self.full_macs, self._previous
        return np.array([*self._features[step], *progress], np.float32)

    def count(self, action: float) -> int:
        """How many units an action removes at this step, within the constraint."""
        width = self.groups[self.step].width
        count = self._count(action, width)
        if not self._constrains:
            return count
        own = self._shrinks[self.step]
        later = self._macs[self._shrinks[self.step + 1 :].any(axis=0) & ~own].sum()
        # The paper's Algorithm 1: remove what later steps cannot be counted on for.
        excess = self.macs - self._budget - self._later_action * later
        needed = np.clip(excess / (self._macs[own].sum() or 1), 0, 1)
        size = self._group_size
        count = max(count, math.ceil(needed * width / size - 1e-9) * size)
        # That estimate ignores the later steps' rounding, so count exactly as well.
        widths = self._narrowest(self._later_action)
        widths[: self.step] = [self.keep[g.ids].sum() for g in self.groups[: self.step]]
        most = self._count(1, width)
        while count < most:
            widths[self.step] = width - count
            if round(self._cost(widths)) <= self._budget:
                break
            count += self._group_size
        return min(count, most)

    def advance(self, units: np.ndarray) -> float:
        """Removes some of this step's units. Returns the share that they are."""
        group = self.groups[self.step]
        self.keep[group.start + units] = False
        self._macs = self._layer_macs(self.keep)
        self._previous = len(units) / group.width
        self.step += 1
        return self._previous

    def _count(self, action: float, width: int) -> int:
        """Rounds down to whole sets of `group_size`, one of which must stay."""
        count = min(
            selection.count_for(action, width), max(0, width - self._group_size)
        )
        return count // self._group_size * self._group_size

    def _narrowest(self, action: float) -> np.ndarray:
        return np.array([width - self._count(action, width) for width in self._widths])

    def _later_action_for(self, density: float) -> float:
        """The share that steps are counted on for: more, if the budget needs that."""
        for high in np.linspace(self._later_action, 1, 41).tolist():
            least = round(self._cost(self._narrowest(high)))
            if least <= self._budget:
                return high
        raise ValueError(
            f"`target_density={density:g}` cannot be reached: the least is "
            f"{math.ceil(1e4 * least / self.full_macs) / 1e4:g}, with all "
            f"{len(self.groups)} steps at their narrowest. Raise it, list more "
            "`layers`, or lower `group_size`."
        )

    def _layer_macs(self, keep: Keep) -> np.ndarray:
        structure = self._structure
        return np.array([costs.node_macs(structure, n, keep) for n in self._nodes], int)

    def _shrunk_by(self, group: Group) -> np.ndarray:
        keep = self._structure.keep_all()
        keep[group.start] = False
        return self._layer_macs(keep) < self._full

    def _scaled_features(self) -> np.ndarray:
        """The nine fixed features, each from 0 to 1. A constant one is 0."""
        structure, rows = self._structure, []
        for index, group in enumerate(self.groups):
            node = structure.producers[group][0]
            shape = list(structure.network.specs[node.inputs[0]].shape[1:]) or [1]
            first = getattr(node.op, "data_format", None) == "channels_first"
            inputs = shape.pop(0 if first else -1)
            height, width = [*shape, 1, 1][:2]
            stride = getattr(node.op, "strides", [0])[0]
            size = getattr(node.op, "kernel_size", [1])[0]
            weights = math.prod(structure.producer_kernels(group)[0][0].shape)
            macs = self._full[self._shrinks[index]].sum()
            rows.append(
                [index, group.width, inputs, height, width, stride, size, weights, macs]
            )
        values = np.nan_to_num(np.array(rows, float))
        return (values - values.min(axis=0)) / np.maximum(np.ptp(values, axis=0), 1)
