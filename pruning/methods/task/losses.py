"""Each example's own loss, computed by Keras."""

from typing import Any

import keras

from unitprune.backend.tensors import Tensor
from unitprune.methods.task import weighting
from unitprune.methods.task.outputs import Output, with_last_axis


def resolve(loss: Any) -> Any:
    """The class instance or the function that `compile` takes a loss for, or None."""
    if isinstance(loss, str) and loss.lower() in ("crossentropy", "ce"):
        return _crossentropy_by_shapes
    return keras.losses.get(loss)


def as_object(loss: Any) -> keras.Loss:
    """A `keras.Loss`, which applies masks and weights, for a resolved loss."""
    return loss if isinstance(loss, keras.Loss) else _FunctionLoss(loss)


def usual_loss(output: Output) -> keras.Loss | None:
    """The loss for an output of a model that has none: cross-entropy or its error."""
    if output.kind == "discrete":
        return None
    if not output.classifies:
        return keras.losses.MeanSquaredError()
    from_logits = output.kind.endswith("logits")

    def crossentropy(labels: Tensor, values: Tensor) -> Tensor:
        if output.is_binary or output.picks_one:
            if is_sparse(labels, values):
                labels = keras.ops.one_hot(
                    class_numbers(labels, values), values.shape[-1]
                )
            return keras.losses.binary_crossentropy(labels, values, from_logits)
        if is_sparse(labels, values):
            labels = class_numbers(labels, values)
            return keras.ops.sparse_categorical_crossentropy(
                labels, values, from_logits
            )
        return keras.losses.categorical_crossentropy(labels, values, from_logits)

    return _FunctionLoss(crossentropy)


def example_losses(
    loss: keras.Loss,
    labels: Tensor,
    values: Tensor,
    mask: Tensor | None,
    weights: Tensor | None,
) -> Tensor:
    """The loss of each example, [examples].

    A loss that has one value for a whole batch, such as Dice, gives it to each.
    """
    # A float32 output is not cast: Keras keeps a softmax's logits on the tensor.
    if keras.backend.standardize_dtype(values.dtype) in ("float16", "bfloat16"):
        values = keras.ops.cast(values, "float32")
    found = loss.call(keras.ops.cast(labels, values.dtype), values)
    if not len(found.shape):
        found = found * keras.ops.ones(keras.ops.shape(values)[:1], found.dtype)
    return weighting.example_means(found, mask, weights)


def is_sparse(labels: Any, values: Any) -> bool:
    """Whether labels are class numbers, and not one value for each of an output's."""
    if len(values.shape) == 1 or values.shape[-1] == 1:
        return False
    return len(labels.shape) < len(values.shape) or labels.shape[-1] == 1


def class_numbers(labels: Tensor, values: Tensor) -> Tensor:
    """Sparse labels as integers, one for each position of an output."""
    return keras.ops.cast(
        keras.ops.reshape(labels, keras.ops.shape(values)[:-1]), "int32"
    )


def true_decisions(output: Output, labels: Tensor, values: Tensor) -> Tensor:
    """A classifier's labels in the form of `Output.decisions`."""
    if is_sparse(labels, values):
        numbers = class_numbers(labels, values)
        if output.is_binary:
            return keras.ops.one_hot(numbers, values.shape[-1], dtype="int32")
        return numbers[..., None]
    labels = keras.ops.cast(labels, "float32")
    labels = keras.ops.reshape(labels, keras.ops.shape(with_last_axis(values)))
    if output.is_binary:
        return keras.ops.cast(labels > 0.5, "int32")
    return output.decisions(labels)


class _FunctionLoss(keras.Loss):
    """A function as a loss. As in `compile`, a last axis of size 1 may be missing."""

    def __init__(self, function: Any) -> None:
        super().__init__(name=getattr(function, "__name__", "loss"))
        self.fn = function

    def call(self, labels: Tensor, values: Tensor) -> Tensor:
        extra = len(values.shape) - len(labels.shape)
        if extra == 1 and values.shape[-1] == 1:
            if len(labels.shape) == 1:
                return self.fn(labels[:, None], values)
            return self.fn(labels, keras.ops.squeeze(values, -1))
        if extra == -1 and labels.shape[-1] == 1:
            if len(values.shape) == 1:
                return self.fn(labels, values[:, None])
            return self.fn(keras.ops.squeeze(labels, -1), values)
        return self.fn(labels, values)


def _crossentropy_by_shapes(labels: Tensor, values: Tensor) -> Tensor:
    if values.shape[-1] == 1:
        return keras.losses.binary_crossentropy(labels, values)
    if is_sparse(labels, values):
        return keras.losses.sparse_categorical_crossentropy(labels, values)
    return keras.losses.categorical_crossentropy(labels, values)
