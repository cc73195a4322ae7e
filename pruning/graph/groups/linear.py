"""A matrix product inside a layer: what repairs measure, and what they change."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from unitprune import backend
from unitprune.backend.tensors import Tensor, to_numpy

Ids = np.ndarray
# Indices of some examples, then of a position in each along every other axis.
Picks = tuple[np.ndarray, ...]
Transform = Callable[[Tensor], Tensor]


def _identity(x: Tensor) -> Tensor:
    return x


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """A variable in the layout that a product needs.

    Attributes:
        variable: The variable.
        shape: The shape of the view.
        read: From a value of the variable to the view.
        write: Back again, with zeros for anything that the view leaves out.
    """

    variable: keras.Variable
    shape: tuple[int, ...]
    read: Transform = _identity
    write: Transform = _identity

    @classmethod
    def of(cls, source: "keras.Variable | View") -> "View":
        """A variable as it is. A view is returned unchanged."""
        return source if isinstance(source, View) else cls(source, tuple(source.shape))

    def then(self, shape: Sequence[int], read: Transform, write: Transform) -> "View":
        """A view of this view."""
        return View(
            self.variable,
            tuple(shape),
            lambda x: read(self.read(x)),
            lambda x: self.write(write(x)),
        )

    def reshaped(self, shape: Sequence[int]) -> "View":
        """The same values in another shape, of which one size may be -1."""
        rest = math.prod(self.shape) // abs(math.prod(shape))
        target = tuple(rest if size == -1 else size for size in shape)
        return self.then(
            target,
            lambda x: keras.ops.reshape(x, target),
            lambda x: keras.ops.reshape(x, self.shape),
        )

    @property
    def dtype(self) -> str:
        """The variable's dtype."""
        return self.variable.dtype

    @property
    def value(self) -> Tensor:
        """The view of the variable's value now."""
        return self.read(keras.ops.convert_to_tensor(self.variable))

    def numpy(self) -> np.ndarray:
        """`value`, as an array."""
        return keras.ops.convert_to_numpy(self.value)

    def stored(self, viewed: np.ndarray) -> np.ndarray:
        """`write`, for an array."""
        return to_numpy(self.write(keras.ops.convert_to_tensor(viewed, self.dtype)))

    def assign(self, viewed: np.ndarray) -> None:
        """Sets the part of the variable that the view shows."""
        value = self.stored(viewed)
        if value.size > viewed.size:
            value = (
                value
                + keras.ops.convert_to_numpy(self.variable)
                - self.stored(self.numpy())
            )
        self.variable.assign(value)


def along(values: Tensor, axis: int, rank: int) -> Tensor:
    """Shapes values [units] or [examples, units] to broadcast along `axis`."""
    shape = [1] * rank
    shape[axis] = values.shape[-1]
    if len(values.shape) == 2:
        shape[0] = -1
    return keras.ops.reshape(values, shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Linear:
    """Computes `activation(product(x, kernel) + bias)`.

    Attributes:
        kernel: [*window, inputs, outputs].
        bias: [outputs], or None.
        inputs: The units along the kernel's inputs.
        outputs: Those along its outputs.
        places: The shape of the product without its units, batch axis included.
        product: Applies any such kernel to a tensor.
        activation: Follows the bias.
        axis: The axis of the units, in the input and in the product.
        kind: "conv" or "dense".
        padded: Whether the product sees zeros beyond the border.
        fit: The best repair that it can take: "any", "local" (a refit from the
            covariance alone) or "mean".
        with_bias: The settings that give the layer a bias. None if there are none.
        window: The window of a convolution whose kernel is given as a matrix,
            [window * inputs, outputs].
    """

    kernel: View
    bias: View | None
    inputs: Ids
    outputs: Ids
    places: tuple[int, ...]
    product: Callable[[Tensor, Tensor], Tensor] = keras.ops.matmul
    activation: Transform = _identity
    axis: int = -1
    kind: str = "dense"
    padded: bool = False
    fit: str = "any"
    with_bias: Mapping[str, Any] | None = None
    window: tuple[int, ...] | None = None

    def apply(self, x: Tensor, kernel: Tensor = None) -> Tensor:
        """The product alone, at the precision of the weights."""
        kernel = self.kernel.value if kernel is None else kernel
        return self.product(keras.ops.cast(x, self.kernel.dtype), kernel)

    def add_bias(self, product: Tensor, shift: Tensor = None) -> Tensor:
        """Adds the layer's bias to a product, and `shift` [outputs] with it."""
        if self.bias is not None:
            shift = self.bias.value if shift is None else self.bias.value + shift
        if shift is None:
            return product
        return product + along(shift, self.axis, len(product.shape))

    def activate(self, total: Tensor, dtype: str) -> Tensor:
        """The layer's output, of type `dtype`, from its product plus its bias."""
        return self.activation(keras.ops.cast(total, dtype))

    def grid(self, x: np.ndarray) -> tuple[int, ...]:
        """The positions that the product of an input has."""
        if self.kind == "dense":
            return x.shape[1 : len(self.places)]
        return self._sources(np.moveaxis(x, self.axis, -1).shape[1:-1]).shape[:-1]

    def rows(self, x: np.ndarray, picks: Picks) -> np.ndarray:
        """What the kernel is multiplied with at some positions, [rows, columns]."""
        if self.kind == "dense":
            return x[picks].reshape(len(picks[0]), len(self.inputs))
        x = np.moveaxis(x, self.axis, -1)
        sources = self._sources(x.shape[1:-1])[picks[1:]]
        flat = x.reshape(len(x), -1, x.shape[-1])
        rows = flat[picks[0][:, None], sources]
        rows[sources < 0] = 0
        return rows.reshape(len(rows), math.prod(rows.shape[1:]))

    @functools.cached_property
    def _sources(self) -> Callable[[tuple[int, ...]], np.ndarray]:
        """For an input's size, the position that each window reads. -1 is padding.

        The product is run on an image whose pixels are numbered, with a one-hot
        kernel. So strides, dilation, padding and transposition need no arithmetic.
        """
        window = self.kernel.shape[:-2]
        slots = math.prod(self.window or window)

        @functools.cache
        def find(size: tuple[int, ...]) -> np.ndarray:
            numbers = 1 + np.arange(math.prod(size), dtype=np.float32)
            image = np.moveaxis(numbers.reshape(1, *size, 1), -1, self.axis)
            one_hot = np.eye(slots, dtype=np.float32).reshape(*window, -1, slots)
            with backend.full_precision():  # TF32 would round the numbers.
                tensors = map(keras.ops.convert_to_tensor, (image, one_hot))
                found = to_numpy(self.product(*tensors))
            return np.moveaxis(np.rint(found).astype(int), self.axis, -1)[0] - 1

        return find
