"""Applies sample weights and the masks of padded sequences to values by position."""

import keras

from unitprune.backend.tensors import Tensor


def position_weights(values: Tensor, *factors: Tensor | None) -> Tensor:
    """The product of some masks and weights, in the shape of `values`.

    A factor that is None counts as 1. Each starts at the axis of examples.
    """
    product = keras.ops.ones_like(values, "float32")
    for factor in factors:
        if factor is not None:
            product *= _aligned(keras.ops.cast(factor, "float32"), len(values.shape))
    return product


def example_means(
    values: Tensor, mask: Tensor | None = None, weights: Tensor | None = None
) -> Tensor:
    """Each example's weighted mean over its unpadded positions, [examples]."""
    axes = tuple(range(1, len(values.shape)))
    if weights is not None:
        values = values * keras.ops.cast(
            position_weights(values, weights), values.dtype
        )
    if not axes:
        return values
    if mask is None:
        return keras.ops.mean(values, axis=axes)
    valid = keras.ops.cast(position_weights(values, mask), values.dtype)
    total = keras.ops.sum(keras.ops.where(valid > 0, values, 0), axis=axes)
    return total / keras.ops.maximum(keras.ops.sum(valid, axis=axes), 1)


def _aligned(factor: Tensor, rank: int) -> Tensor:
    extra = len(factor.shape) - rank
    if extra > 0:
        return keras.ops.mean(factor, axis=tuple(range(rank, rank + extra)))
    return factor[(..., *[None] * -extra)]
