"""Registers and finds repairs."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.structure import Keep
from unitprune.methods import masks
from unitprune.methods.statistics.cache import Statistics
from unitprune.methods.statistics.covariance import Covariance
from unitprune.utils import blas
from unitprune.utils.registries import Registry


class Repair(NamedTuple):
    """For some consumers, a new kernel, and a shift [outputs] of the bias."""

    kernels: Mapping[Node, np.ndarray]
    shifts: Mapping[Node, np.ndarray]


class Consumer:
    """The argument of a repair: a layer that loses inputs, as `x @ weights + bias`.

    A convolution has one input for each channel at each place in its window.

    Attributes:
        name: The layer's name.
        weights: A copy of its weights, [inputs, outputs].
        kept: True for the inputs that stay, [inputs].
        mean: Of each input, [inputs].
        statistics: The engine's own form of the inputs' statistics.
    """

    def __init__(self, name: str, statistics: Covariance, keep: Keep) -> None:
        folded = statistics.folded
        self.name, self.statistics = name, statistics
        self.weights = folded.fold(folded.design_matrix.matrix()).copy()
        self.kept, self.mean = keep[folded.ids], statistics.mean

    @property
    def covariance(self) -> np.ndarray:
        """Of the inputs, [inputs, inputs]. A grouped convolution's is diagonal."""
        matrix = self.statistics.matrix
        return matrix if matrix.ndim == 2 else np.diag(matrix)


# From a consumer to its new weights [inputs, outputs] and its bias's shift [outputs].
RepairFunction = Callable[[Consumer], tuple[np.ndarray, Any]]


@dataclasses.dataclass(frozen=True)
class RepairMethod:
    """A registered repair.

    Attributes:
        compute: Gives the repair for the live units that a `Keep` leaves out.
        changes_kernels: Whether it may change more than biases.
        refits_layers: Whether a rebuilt model is then refitted layer by layer.
        function: The function that it was made from, if any.
    """

    compute: Callable[[Statistics, Keep], Repair]
    changes_kernels: bool = True
    refits_layers: bool = False
    function: RepairFunction | None = None


REPAIRS = Registry[RepairMethod]("repair")


def register_repair(function: RepairFunction) -> RepairFunction:
    """Makes a repair known by its name, in Python and (as `@name` too) in gin.

    The function is called for each `Consumer` of removed units. It returns that
    layer's new weights [inputs, outputs], and what to add to its bias [outputs]. The
    rows of removed inputs are ignored.
    """
    return REPAIRS.register(function, by_consumer)


def by_consumer(function: RepairFunction, refits_layers: bool = False) -> RepairMethod:
    """The method that repairs each consumer with a function."""

    def compute(statistics: Statistics, keep: Keep) -> Repair:
        return repair_consumers(function, consumers_of(statistics, keep))

    return RepairMethod(compute, refits_layers=refits_layers, function=function)


def repair_name(value: Any) -> str:
    """A registered repair's name. `is_bp`'s True is "mean", and False is "none"."""
    if isinstance(value, str) or callable(value):
        return REPAIRS.name_of(value)
    if value not in (True, False):
        raise ValueError(
            f"A repair (`is_bp`) must be True or False, or one of {tuple(REPAIRS)}, "
            f"got {value!r}."
        )
    return "mean" if value else "none"


def compute(name: str, statistics: Statistics, keep: Keep) -> Repair:
    """The repair of this name, for the live units that `keep` leaves out."""
    return REPAIRS[name].compute(statistics, keep)


def repair_consumers(
    function: RepairFunction, consumers: Mapping[Node, Consumer]
) -> Repair:
    """Runs a repair's function on some consumers, and checks what it returns."""
    kernels, shifts = {}, {}
    for node, consumer in consumers.items():
        shape, dtype = consumer.weights.shape, consumer.weights.dtype
        with blas.threads_for(len(consumer.kept)):
            weights, shift = _checked(function(consumer), shape, function, consumer)
        folded = consumer.statistics.folded
        kernels[node] = folded.kernel((weights * consumer.kept[:, None]).astype(dtype))
        shifts[node] = shift.reshape(folded.places, -1).sum(axis=0).astype(dtype)
    return Repair(kernels, shifts)


def consumers_of(
    statistics: Statistics, keep: Keep, is_wanted: Callable[[Node], bool] | None = None
) -> dict[Node, Consumer]:
    """The layers that read live units which `keep` leaves out."""
    structure = statistics.structure
    cut = structure.cut_groups(keep | ~masks.current(structure))
    return {
        node: Consumer(structure.network.name(node), statistics.covariances[node], keep)
        for node in filter(is_wanted, structure.consumers_of(cut))
    }


def _checked(
    returned: Any, shape: tuple[int, ...], function: Any, consumer: Consumer
) -> tuple[np.ndarray, np.ndarray]:
    is_pair = isinstance(returned, tuple) and len(returned) == 2
    if not (
        is_pair
        and np.shape(returned[0]) == shape
        and np.shape(returned[1]) in ((), shape[1:])
        and all(np.isfinite(each).all() for each in returned)
    ):
        raise ValueError(
            f"Repair {function.__name__!r} must return `(weights, shift)` for "
            f"{consumer.name!r}: finite arrays of shapes {shape} and {shape[1:]}."
        )
    return np.asarray(returned[0]), np.broadcast_to(returned[1], shape[1:])
