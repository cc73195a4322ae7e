"""A layer as two thinner ones: which layers can be split, and into what.

A k x k convolution becomes a k x 1 convolution to `rank` channels and a 1 x k one,
as in Jaderberg et al. 2014 and Tai et al. 2016. A dense layer is the case k = 1.
"""

import collections
import math
import re
import string
from typing import Any, NamedTuple

import keras
import numpy as np
import scipy.linalg

from unitprune.backend import sublayers
from unitprune.graph.execution.nodes import Node, Scope, Step, Whole
from unitprune.graph.groups.structure import Keep, Structure

_CONVOLUTIONS = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)
_SPLITTABLE = (*_CONVOLUTIONS, keras.layers.Dense, keras.layers.EinsumDense)


class Factors(NamedTuple):
    """A kernel's matrix as `first @ second`, at full width.

    Attributes:
        first: [first window * inputs, rank].
        second: [rank, second window * outputs].
    """

    first: np.ndarray
    second: np.ndarray

    def truncated(self, rank: int) -> "Factors":
        """The leading components."""
        return Factors(self.first[:, :rank], self.second[:rank])


def splittable(structure: Structure) -> list[Node]:
    """The products whose layers can be split, in the network's order."""
    network = structure.network
    wrapped = _wrapped(network.root)
    users = collections.Counter(
        id(weight)
        for node in network.nodes
        for weight in getattr(node.op, "weights", ())
    )
    found = []
    for product in structure.every_node:
        node, linear = product.host or product, structure.facts[product].linear
        layer = node.op
        if linear is None or sublayers.stock_class(layer) not in _SPLITTABLE:
            continue
        is_plain = (
            linear.fit == "any"
            and not getattr(layer, "lora_enabled", False)
            and layer.kernel_constraint is None
            and users[id(linear.kernel.variable)] == 1
        )
        has_sizes = None not in linear.places
        is_einsum = isinstance(layer, keras.layers.EinsumDense)
        is_ordered = not is_einsum or _is_like_dense(layer)
        if is_plain and has_sizes and is_ordered and node not in wrapped:
            found.append(product)
    return found


def _wrapped(step: Step) -> set[Step]:
    """The calls that a wrapper such as `TimeDistributed` makes: it holds one layer."""
    if not isinstance(step, Scope | Whole):
        return set()
    own = step.steps if isinstance(step, Whole) else ()
    return {*own, *(each for inner in step.steps for each in _wrapped(inner))}


def _einsum_terms(layer: Any) -> tuple[str, str, str]:
    """An equation's axes that are carried through, summed over, and made."""
    source, kernel, result = re.split(",|->", layer.equation.replace(" ", ""))
    summed = "".join(axis for axis in kernel if axis not in result)
    return source.removesuffix(summed), summed, kernel.removeprefix(summed)


def _is_like_dense(layer: Any) -> bool:
    """Whether an einsum layer sums over its last axes, and appends the new ones."""
    carried, summed, made = _einsum_terms(layer)
    result = layer.equation.replace(" ", "").partition("->")[2]
    return bool(summed) and result == carried + made


class Split:
    """How one product is split. The first layer takes some axes of its window.

    Attributes:
        layer: The layer.
        first_size: The number of places in the first layer's window.
        second_size: Likewise in the second's.
    """

    def __init__(self, structure: Structure, product: Node) -> None:
        node = product.host or product
        self.layer, self._linear = node.op, structure.linear(product)
        *window, self._inputs, self._outputs = self._linear.kernel.shape
        self._window = np.array(window, int)
        self._is_first = _first_axes(window, self._inputs, self._outputs)
        self.first_size = int(self._window[self._is_first].prod())
        self.second_size = int(self._window[~self._is_first].prod())
        self._batch = structure.network.batch_size
        self._input_shape = structure.network.specs[node.inputs[0]].shape
        axes = np.arange(len(window))
        # A kernel's axes, with those of the first layer before those of the second.
        self._order = [
            *axes[self._is_first],
            len(window),
            *axes[~self._is_first],
            len(window) + 1,
        ]

    @property
    def full_rank(self) -> int:
        """The rank at which a split loses nothing."""
        return min(self.weights_per_rank)

    @property
    def weights_per_rank(self) -> tuple[int, int]:
        """The weights of the first and of the second layer, for each unit of rank."""
        return self.first_size * self._inputs, self.second_size * self._outputs

    @property
    def positions(self) -> tuple[float, float]:
        """The places at which each of the two layers is applied, for one example."""
        first = list(self._linear.places)
        if len(self._window):
            sizes = list(self._input_shape)
            del sizes[self._linear.axis]
            for axis in np.flatnonzero(~self._is_first) - len(self._window):
                first[axis] = sizes[axis]
        both = first, self._linear.places
        return math.prod(both[0]) / self._batch, math.prod(both[1]) / self._batch

    def matrix(self, kernel: np.ndarray) -> np.ndarray:
        """A kernel as [first window * inputs, second window * outputs]."""
        return kernel.transpose(self._order).reshape(self.weights_per_rank)

    def kernel(self, factors: Factors) -> np.ndarray:
        """The single kernel that computes what the two layers do."""
        shape = np.array(self._linear.kernel.shape)[self._order]
        product = (factors.first @ factors.second).reshape(shape)
        kernel = product.transpose(np.argsort(self._order))
        return kernel.astype(self._linear.kernel.dtype, copy=False)

    def kernels(self, factors: Factors, keep: Keep) -> tuple[np.ndarray, np.ndarray]:
        """The narrow layers' weights, each [its window, its inputs, its outputs]."""
        rows, columns = self.kept(keep)
        first, second = factors.first[rows], factors.second[:, columns]
        by_place = second.reshape(len(second), self.second_size, -1)
        return first.reshape(self.first_size, -1, len(second)), by_place.swapaxes(0, 1)

    def by_windows(self, values: np.ndarray) -> np.ndarray:
        """Turns a first axis [window * inputs] into [first * inputs, second]."""
        shaped = values.reshape(*self._window, self._inputs, -1)
        rows = shaped.transpose(self._order)
        return rows.reshape(-1, self.second_size, *values.shape[1:])

    def kept(self, keep: Keep) -> tuple[np.ndarray, np.ndarray]:
        """True for the rows, and for the columns, of `matrix` that stay."""
        return (
            np.tile(keep[self._linear.inputs], self.first_size),
            np.tile(keep[self._linear.outputs], self.second_size),
        )

    def highest_rank(self, keep: Keep) -> int:
        """`full_rank`, if only the units in `keep` stay."""
        rows, columns = self.kept(keep)
        return int(min(rows.sum(), columns.sum()))

    def widened(self, factors: Factors, keep: Keep) -> Factors:
        """Factors of the kept part of `matrix`, with zeros for the rest."""
        (rows, columns), rank = self.kept(keep), len(factors.second)
        first = np.zeros((len(rows), rank), self._linear.kernel.dtype)
        second = np.zeros((rank, len(columns)), first.dtype)
        first[rows], second[:, columns] = factors
        return Factors(first, second)

    def plain_factors(self, keep: Keep, rank: int) -> Factors:
        """The truncated SVD of the kept weights, which needs no data."""
        matrix = self.matrix(self._linear.kernel.numpy())[np.ix_(*self.kept(keep))]
        matrix = matrix.astype(np.promote_types(matrix.dtype, np.float32))
        left, values, right = scipy.linalg.svd(matrix, full_matrices=False)
        roots = np.sqrt(values)
        factors = Factors(left * roots, roots[:, None] * right).truncated(rank)
        return self.widened(factors, keep)

    def random_factors(self, rank: int) -> Factors:
        """Factors for a model that is only to be timed."""
        rng, (rows, columns) = np.random.default_rng(0), self.weights_per_rank
        first = rng.standard_normal((rows, rank), np.float32) / rows**0.5
        return Factors(first, rng.standard_normal((rank, columns), np.float32) / rank)

    def settings(self, config: dict[str, Any], rank: int) -> list[dict[str, Any]]:
        """What the first and the second layer change in the layer's config."""
        first: dict[str, Any] = {"activation": None, "activity_regularizer": None}
        second: dict[str, Any] = {}
        if isinstance(self.layer, keras.layers.Dense):
            first.update(units=rank, use_bias=False)
        elif isinstance(self.layer, keras.layers.EinsumDense):
            carried, summed, made = terms = _einsum_terms(self.layer)
            axis = next(x for x in string.ascii_lowercase if x not in "".join(terms))
            shape = keras.tree.flatten(config["output_shape"])[: -len(made)]
            first.update(
                equation=f"{carried}{summed},{summed}{axis}->{carried}{axis}",
                output_shape=(*shape, rank),
                bias_axes=None,
            )
            second["equation"] = f"{carried}{axis},{axis}{made}->{carried}{made}"
        else:
            first.update(filters=rank, use_bias=False)
            for changes, is_own in ((first, self._is_first), (second, ~self._is_first)):
                for field in ("kernel_size", "strides", "dilation_rate"):
                    changes[field] = tuple(np.where(is_own, config[field], 1).tolist())
                if not is_own.any():
                    changes["padding"] = "valid"
        # An initializer may hold values of the old shape, and the weights get copied.
        return [{**x, "kernel_initializer": "glorot_uniform"} for x in (first, second)]


def _first_axes(window: list[int], inputs: int, outputs: int) -> np.ndarray:
    """True for the axes of a window that go to the first layer."""
    is_wide = np.array(window, int) > 1
    if is_wide.sum() > 1:
        return np.arange(len(window)) <= np.argmax(is_wide)
    # A window along one axis is cheaper on the narrower side. A 1 x 1 layer's strides
    # go first, so that both halves skip the same places.
    return np.full(len(window), not is_wide.any() or inputs <= outputs)
