"""Mask types: which weights go together, and how such a block is scored."""

import dataclasses
import math
import re
from typing import Any, Protocol

import numpy as np

from unitprune.recipes.runtime.layouts import INPUTS, OUTPUTS, Layout
from unitprune.utils import checks

_NAMED = ("unstructured", "filter", "channel", "block4", "block", "tensorrt")
_N_OF_M_TOLERANCE = 0.01


def read_mask_type(value: Any) -> str | list[int]:
    """Checks a `mask_type`, and gives it its usual spelling."""
    if checks.is_integer(value) and value > 60:
        value = "{}:{}".format(*divmod(value, 60))  # YAML 1.1 reads 2:4 as 124.
    if isinstance(value, list | tuple):
        if len(value) == 2 and all(
            checks.is_integer(x) and (x > 0 or x == -1) for x in value
        ):
            return [int(x) for x in value]
    elif isinstance(value, str):
        value = value.strip().lower()
        found = re.fullmatch(r"(\d{1,4}):(\d{1,4})", value)
        if value in _NAMED or (found and 0 < int(found[1]) < int(found[2])):
            return value
    raise ValueError(
        checks.unknown("mask type", value, (*_NAMED, "N:M", "[outputs, inputs]"))
    )


def lowest(scores: np.ndarray, count: int) -> np.ndarray:
    """True for exactly the `count` lowest of flat scores. Of equals, the first."""
    if count <= 0:
        return np.zeros(len(scores), bool)
    threshold = np.partition(scores, count - 1)[count - 1]
    chosen = scores < threshold
    ties = np.flatnonzero(scores == threshold)
    chosen[ties[: count - np.count_nonzero(chosen)]] = True
    return chosen


class Blocks(Protocol):
    """One weight, divided into the blocks that a mask keeps or drops whole."""

    @property
    def count(self) -> int:
        """The number of blocks."""

    def scores(self, weights: np.ndarray) -> np.ndarray:
        """A score for each block, [count]."""

    def spread(self, stays: np.ndarray) -> np.ndarray:
        """From True for the blocks that stay to True for the weights that do."""


@dataclasses.dataclass(frozen=True, eq=False)
class UnitSlices:
    """All that a kernel has of each unit of a group, scored by its L2 norm.

    Attributes:
        shape: The kernel's shape.
        axis: The axis of the units.
        units: The unit at each place along it. `count` marks another group's.
        count: The number of units.
    """

    shape: tuple[int, ...]
    axis: int
    units: np.ndarray
    count: int

    def scores(self, weights: np.ndarray) -> np.ndarray:
        squares = np.square(weights, dtype=float).sum(axis=self._others)
        return np.sqrt(np.bincount(self.units, squares, self.count)[: self.count])

    def spread(self, stays: np.ndarray) -> np.ndarray:
        along = np.append(stays, True)[self.units]
        return np.broadcast_to(np.expand_dims(along, self._others), self.shape)

    @property
    def _others(self) -> tuple[int, ...]:
        return tuple(x for x in range(len(self.shape)) if x != self.axis)


@dataclasses.dataclass(frozen=True)
class _Slices:
    """Filters or input channels, along `axes` of the layout, scored by L2 norm."""

    layout: Layout
    axes: tuple[int, ...]

    @property
    def count(self) -> int:
        return math.prod(self.layout.sizes[axis] for axis in self.axes)

    def scores(self, weights: np.ndarray) -> np.ndarray:
        others = tuple(axis for axis in range(3) if axis not in self.axes)
        squares = np.square(self.layout.read(weights), dtype=float)
        return np.sqrt(squares.sum(axis=others)).ravel()

    def spread(self, stays: np.ndarray) -> np.ndarray:
        sizes = self.layout.sizes
        grid = stays.reshape([n if x in self.axes else 1 for x, n in enumerate(sizes)])
        return self.layout.write(np.broadcast_to(grid, sizes))


@dataclasses.dataclass(frozen=True)
class _Tiles:
    """So many inputs by so many outputs at each position, scored by mean size."""

    layout: Layout
    inputs: int
    outputs: int

    @property
    def count(self) -> int:
        positions, inputs, outputs = self.layout.sizes
        return positions * math.ceil(inputs / self.inputs) * outputs // self.outputs

    def scores(self, weights: np.ndarray) -> np.ndarray:
        sizes = np.abs(self.layout.read(weights))
        for axis, step in ((INPUTS, self.inputs), (OUTPUTS, self.outputs)):
            if step > 1:
                starts = np.arange(0, sizes.shape[axis], step)
                counts = np.diff(starts, append=sizes.shape[axis])
                sizes = np.add.reduceat(sizes, starts, axis)
                sizes /= counts[:, None] if axis == INPUTS else counts
        return sizes.ravel()

    def spread(self, stays: np.ndarray) -> np.ndarray:
        positions, inputs, outputs = self.layout.sizes
        grid = stays.reshape(positions, -1, outputs // self.outputs)
        if self.inputs * self.outputs > 1:
            grid = grid.repeat(self.inputs, INPUTS).repeat(self.outputs, OUTPUTS)
        return self.layout.write(grid[:, :inputs])


@dataclasses.dataclass(frozen=True)
class _SingleWeights:
    """For N:M masks, in an order that puts an output's inputs side by side."""

    layout: Layout

    @property
    def count(self) -> int:
        return math.prod(self.layout.sizes)

    def scores(self, weights: np.ndarray) -> np.ndarray:
        return np.moveaxis(np.abs(self.layout.read(weights)), OUTPUTS, 0).ravel()

    def spread(self, stays: np.ndarray) -> np.ndarray:
        positions, inputs, outputs = self.layout.sizes
        grid = stays.reshape(outputs, positions, inputs)
        return self.layout.write(np.moveaxis(grid, 0, OUTPUTS))


@dataclasses.dataclass(frozen=True)
class Pattern:
    """A mask type, as `read_mask_type` gives it."""

    mask_type: Any

    @property
    def n_of_m(self) -> tuple[int, int] | None:
        """For N:M, the two numbers."""
        text = "2:4" if self.mask_type == "tensorrt" else str(self.mask_type)
        kept, _, size = text.partition(":")
        return (int(kept), int(size)) if size else None

    def check_level(self, sparsity: float) -> None:
        """Refuses a sparsity that N:M cannot have."""
        if self.n_of_m and sparsity:
            level = 1 - self.n_of_m[0] / self.n_of_m[1]
            if abs(sparsity - level) > _N_OF_M_TOLERANCE:
                raise ValueError(
                    f"a {self.mask_type} mask has a sparsity of 0 or {level:.3g}, not "
                    f"{sparsity:.3g}. Set `init_sparsity` and `final_sparsity` to that."
                )

    @property
    def keeps_one(self) -> bool:
        """Whether the best block always stays, since a layer needs a unit."""
        return self.mask_type in ("filter", "channel")

    def blocks(self, name: str, layout: Layout) -> Blocks:
        """The blocks of one weight. Refuses a weight that they do not fit."""
        if self.mask_type == "filter":
            return _Slices(layout, layout.filters)
        if self.mask_type == "channel":
            if not layout.channels:
                raise ValueError(
                    f"{name} has no input channels. Leave it out of `params`."
                )
            return _Slices(layout, layout.channels)
        _, inputs, outputs = layout.sizes
        if self.n_of_m:
            if math.prod(layout.sizes) % self.n_of_m[1] == 0:
                return _SingleWeights(layout)
        elif isinstance(self.mask_type, list):
            tile_outputs = outputs if self.mask_type[0] < 0 else self.mask_type[0]
            tile_inputs = inputs if self.mask_type[1] < 0 else self.mask_type[1]
            if inputs % tile_inputs == outputs % tile_outputs == 0:
                return _Tiles(layout, tile_inputs, tile_outputs)
        else:
            return _Tiles(layout, 1 if self.mask_type == "unstructured" else 4, 1)
        raise ValueError(
            f"the mask type {self.mask_type} does not divide {name}, which has "
            f"{outputs} outputs and {inputs} inputs. Leave it out of `params`."
        )

    def choose(self, scores: np.ndarray, sparsity: float) -> np.ndarray:
        """True for the blocks that go."""
        if not self.n_of_m or not sparsity:
            return lowest(scores, round(sparsity * len(scores)))
        kept, size = self.n_of_m
        ranks = scores.reshape(-1, size).argsort(kind="stable").argsort()
        return (ranks < size - kept).ravel()
