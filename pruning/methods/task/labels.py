"""Refuses labels and sample weights that do not fit their output."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from unitprune.methods.task import evidence, losses
from unitprune.methods.task.outputs import Output


def checked_weights(weights: np.ndarray) -> np.ndarray:
    """Sample weights as float32."""
    if weights.dtype.kind not in "biuf" or not (weights >= 0).all():
        raise ValueError(
            "Sample weights, the third part of `(x, y, weights)`, must be numbers of "
            "at least 0, with no NaN."
        )
    return weights.astype(np.float32, copy=False)


def checked_labels(
    labels: np.ndarray,
    output: Output,
    shape: tuple[int | None, ...],
    loss: Any,
    counting: Callable[[], np.ndarray | None],
) -> np.ndarray:
    """An output's labels, ready for a loss.

    Args:
        labels: Of some examples.
        output: What the output is.
        shape: Its shape.
        loss: Its compiled loss, or None. A user's own loss may take any numbers.
        counting: Gives True for the positions that are neither padding nor of weight
            0, or None if all count. Labels elsewhere may be anything.
    """
    if output.kind == "discrete":
        return labels
    labels = _numbers(labels, output)
    if loss is not None and evidence.stock_name(loss) in (None, "ctc"):
        return labels
    _require_shape(labels, output, shape)
    is_valid, expected = _validity(labels, output, shape, loss)
    if is_valid.all():
        return labels
    counts = counting()
    if counts is not None:
        counts = counts.reshape(*counts.shape, *[1] * (labels.ndim - counts.ndim))
    wrong = labels[~is_valid if counts is None else ~is_valid & counts]
    if wrong.size:
        raise ValueError(
            f"Output {output.name!r} is taken as {output.kind}, so its labels must be "
            f"{expected}, but they include {wrong[0]:g}. Correct or remove those "
            "labels (a mask of 0 and 255 needs dividing by 255), give them a sample "
            "weight of 0, or compile the model with the loss that it was trained with."
        )
    return np.where(is_valid, labels, 0)


def ignored_class(loss: Any) -> int | None:
    """The label that a loss skips, such as 255 for the void in a segmentation."""
    return evidence.loss_setting(loss, "ignore_class")


def _numbers(labels: np.ndarray, output: Output) -> np.ndarray:
    if labels.dtype.kind in "iu":
        return labels
    is_text = labels.dtype.kind in "SU" or (
        labels.dtype == object and any(isinstance(x, str | bytes) for x in labels.flat)
    )
    if is_text:
        raise ValueError(
            f"The labels of output {output.name!r} are text, such as "
            f"{labels.ravel().tolist()[0]!r}. Turn them into the numbers that the "
            "model was trained on, as `keras.layers.StringLookup` does."
        )
    return labels.astype(keras.config.floatx(), copy=False)


def _require_shape(
    labels: np.ndarray, output: Output, shape: tuple[int | None, ...]
) -> None:
    fitting = [shape[1:], *([shape[1:-1]] if output.classifies else [])]
    sizes = [size for size in labels.shape[1:] if size != 1]
    for wanted in ([size for size in each if size != 1] for each in fitting):
        if None in wanted or math.prod(filter(None, wanted)) == math.prod(sizes):
            return
    numbers = f", or {(None, *shape[1:-1])} for class numbers" * output.is_multiclass
    raise ValueError(
        f"Output {output.name!r} is taken as {output.kind}, so its labels need the "
        f"shape {(None, *shape[1:])}{numbers}, but they have {labels.shape}. Check the "
        "labels, or compile the model with the loss that it was trained with."
    )


def _validity(
    labels: np.ndarray, output: Output, shape: tuple[int | None, ...], loss: Any
) -> tuple[np.ndarray, str]:
    """True for each label that is valid, and what those are in words."""
    if not output.classifies or shape[-1] is None:
        return np.isfinite(labels), "finite numbers"
    if losses.is_sparse(labels, keras.KerasTensor(shape)):
        is_valid = (labels >= 0) & (labels < shape[-1]) & (labels == np.round(labels))
        is_valid |= labels == ignored_class(loss)
        return is_valid, f"class numbers from 0 to {shape[-1] - 1}"
    lowest = -1 if "hinge" in (evidence.stock_name(loss) or "") else 0
    return (labels >= lowest) & (labels <= 1), f"from {lowest} to 1"
