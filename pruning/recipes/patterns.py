"""Mask types: which weights go together, and how such a block is scored."""

import dataclasses
import math
import re
from typing import Any

import numpy as np

from unitprune import checks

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
    chosen[np.flatnonzero(scores == threshold)[: count - np.count_nonzero(chosen)]] = (
        True
    )
    return chosen


@dataclasses.dataclass(frozen=True)
class Pattern:
    """A mask type, for kernels [..., inputs, outputs].

    Attributes:
        mask_type: As `read_mask_type` gives it.
    """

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

    def check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        """Refuses a weight that the blocks do not fit."""
        if self.n_of_m:
            fits = math.prod(shape) % self.n_of_m[1] == 0
        elif isinstance(self.mask_type, list):
            fits = not any(np.mod(_matrix(shape)[-2:], self._block(shape)))
        else:
            fits = True
        if not fits:
            raise ValueError(
                f"the mask type {self.mask_type} does not divide {name}, whose shape "
                f"[..., inputs, outputs] is {shape}. Leave it out of `params`."
            )

    def scores(self, weights: np.ndarray) -> np.ndarray:
        """A score for each block, flat."""
        sizes = np.abs(weights).reshape(_matrix(weights.shape))
        if self.n_of_m:
            return np.moveaxis(sizes, -1, 0).ravel()
        if self.mask_type in ("filter", "channel"):
            others = (0, 1) if self.mask_type == "filter" else (0, 2)
            return np.sqrt(np.square(sizes, dtype=float).sum(axis=others))
        for axis, step in enumerate(self._block(weights.shape), start=1):
            if step > 1:
                starts = np.arange(0, sizes.shape[axis], step)
                counts = np.diff(starts, append=sizes.shape[axis])
                sizes = np.add.reduceat(sizes, starts, axis)
                sizes /= counts[:, None] if axis == 1 else counts
        return sizes.ravel()

    def choose(self, scores: np.ndarray, sparsity: float) -> np.ndarray:
        """True for the blocks that go."""
        if not self.n_of_m or not sparsity:
            return lowest(scores, round(sparsity * len(scores)))
        kept, size = self.n_of_m
        ranks = scores.reshape(-1, size).argsort(kind="stable").argsort()
        return (ranks < size - kept).ravel()

    def spread(self, blocks: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """From a value for each block to one for each weight."""
        places, inputs, outputs = _matrix(shape)
        if self.n_of_m:
            return np.moveaxis(blocks.reshape(outputs, places, inputs), 0, -1).reshape(
                shape
            )
        if self.mask_type in ("filter", "channel"):
            grid = blocks if self.mask_type == "filter" else blocks[:, None]
            return np.broadcast_to(grid, (places, inputs, outputs)).reshape(shape)
        down, across = self._block(shape)
        grid = blocks.reshape(places, -1, outputs // across)
        if down * across > 1:
            grid = grid.repeat(down, 1).repeat(across, 2)[:, :inputs]
        return grid.reshape(shape)

    def _block(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """A block's inputs and outputs."""
        if not isinstance(self.mask_type, list):
            return 1 if self.mask_type == "unstructured" else 4, 1
        _, inputs, outputs = _matrix(shape)
        across, down = self.mask_type
        return inputs if down < 0 else down, outputs if across < 0 else across


def _matrix(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Any shape as [positions, inputs, outputs]."""
    *positions, inputs, outputs = (1, 1, *shape)
    return math.prod(positions), inputs, outputs
