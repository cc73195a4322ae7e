"""Fits a model to a device: allocates by estimates, converts, measures and corrects."""

import math
from typing import Any

import numpy as np

from unitprune.conversion import footprint
from unitprune.conversion.footprint import Footprint
from unitprune.graph.groups.structure import Structure
from unitprune.graph.surgery import rebuild
from unitprune.graph.surgery.edits import Edits
from unitprune.inputs.examples import Chunk
from unitprune.methods.allocation.budget import Chooser, Options
from unitprune.methods.allocation.device import Bytes, DeviceBudget
from unitprune.utils import checks

_TRIES = 7
# The search ends once the binding budget is used this far.
_CLOSE = 0.97
# The converter shares equal buffers, so other weights can make a file a little larger.
_SPARE_BYTES = 64
# Nearer than this to the least estimate, a limit is checked by a conversion.
_DOUBTFUL = 2


def read_limits(max_flash: Any, max_ram: Any) -> Bytes | None:
    """Checks `prune`'s arguments. None if neither is given."""
    if max_flash is None and max_ram is None:
        return None
    footprint.require_converter()
    given = {"max_flash": max_flash, "max_ram": max_ram}
    return Bytes(
        *(math.inf if x is None else checks.byte_count(k, x) for k, x in given.items())
    )


class DeviceFit:
    """The search for edits whose converted model is within some limits.

    Args:
        structure: The model's structure.
        options: What may be edited.
        sample: Examples to convert with.
        limits: In bytes.
    """

    def __init__(
        self, structure: Structure, options: Options, sample: Chunk, limits: Bytes
    ) -> None:
        self._structure, self._sample, self._limits = structure, sample, limits
        self._budget = DeviceBudget(structure, options.finest().decisions)
        self._measured: dict[Any, Footprint] = {}

    def allows(self, found: Footprint | Bytes, spare: int = 0) -> bool:
        """Whether a model is within both limits."""
        return (
            found.flash + spare <= self._limits.flash and found.ram <= self._limits.ram
        )

    def require(self) -> None:
        """Refuses limits that even the smallest model exceeds."""
        smallest = self._budget.smallest()
        least = self._budget.estimate(smallest)
        if not self.allows(Bytes(*(_DOUBTFUL * each for each in least))):
            self._require_fits(smallest)

    def _require_fits(self, smallest: Edits) -> None:
        found, sizes = self._measure(smallest), self._budget.sizes(smallest)
        if self.allows(found, _SPARE_BYTES):
            return
        if found.ram > self._limits.ram:
            name, limit, least = "max_ram", self._limits.ram, found.ram
            cause = f"The peak is then at {self._budget.ram.peak_layer(sizes)!r}"
        else:
            name, limit = "max_flash", self._limits.flash
            least = found.flash + _SPARE_BYTES
            cause = (
                f"The largest layer is then {self._budget.flash.largest_layer(sizes)!r}"
            )
        raise ValueError(
            f"`{name}={limit:.0f}` cannot be reached: the least is {least:,} bytes, "
            f"with all that may be edited at its smallest. {cause}. Raise the budget, "
            "exclude less, or give the model smaller inputs."
        )

    def search(self, choose: Chooser, tighter: Bytes) -> Edits:
        """The mildest edits that measure within the limits, less `tighter`."""
        limits = Bytes(*(x - y for x, y in zip(self._limits, tighter, strict=True)))
        limits = limits._replace(flash=limits.flash - _SPARE_BYTES)
        aims, best, most_used = limits, None, 0.0
        for attempt in range(_TRIES):
            edits = self._budget.choose(aims, choose)
            is_known = self._key(edits) in self._measured
            found, estimate = self._measure(edits), self._budget.estimate(edits)
            used = max(found.flash / limits.flash, found.ram / limits.ram)
            if most_used < used <= 1:
                best, most_used = edits, used
            if best is not None and (most_used >= _CLOSE or is_known):
                break
            # The estimates' errors change little from one choice to the next.
            caution = 0.004 * attempt**2 if used > 1 else 0
            aims = Bytes(
                *(
                    (limit - (real - guess)) * (1 - caution * (real > limit))
                    for limit, real, guess in zip(
                        limits, found[:2], estimate, strict=True
                    )
                )
            )
        if best is None:
            self._require_fits(self._budget.smallest())
            return self._budget.choose(Bytes(0, 0), choose)
        return best

    def excess(self, found: Footprint) -> Bytes:
        """By how much a model is over each limit, or 0."""
        pairs = zip(found[:2], self._limits, strict=True)
        return Bytes(*(max(0, real - limit) for real, limit in pairs))

    def _key(self, edits: Edits) -> Any:
        return tuple(self._budget.sizes(edits))

    def _measure(self, edits: Edits) -> Footprint:
        """That of the shape alone, which needs no repair."""
        if (key := self._key(edits)) not in self._measured:
            shape = rebuild.shape_only(self._structure, edits)
            # The converter leaves out a bias of zeros, which a repair would fill.
            rng = np.random.default_rng(0)
            for weight in shape.model.weights:
                if weight.name in ("bias", "beta"):
                    weight.assign_add(rng.normal(0, 0.1, weight.shape))
            self._measured[key] = footprint.of_model(shape, self._sample)
        return self._measured[key]
