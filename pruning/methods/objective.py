"""Each example's own loss and correctness, for whatever a model puts out."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from unitprune.graph.backend import Tensor
from unitprune.graph.examples import Chunk, Examples
from unitprune.graph.structure import Structure
from unitprune.methods.distance import Output, as_array, probability_kind

Loss = Callable[[Tensor, Tensor], Tensor]


@dataclasses.dataclass(frozen=True)
class CrossEntropy:
    """Cross-entropy for an output of "logits", "softmax" or "sigmoid" values.

    Labels are class numbers, or have the output's shape. An output of width 1
    is a binary classifier.
    """

    kind: str

    def __call__(self, labels: Tensor, output: Tensor) -> Tensor:
        from_logits, width = self.kind == "logits", output.shape[-1]
        labels = _aligned(labels, output)
        sparse = len(labels.shape) < len(output.shape)
        if width == 1 or self.kind == "sigmoid":
            labels = keras.ops.one_hot(labels, width) if sparse else labels
            return keras.losses.binary_crossentropy(labels, output, from_logits)
        if sparse:
            return keras.ops.sparse_categorical_crossentropy(
                labels, output, from_logits
            )
        return keras.losses.categorical_crossentropy(labels, output, from_logits)

    def correct(self, labels: Tensor, output: Tensor) -> Tensor:
        """1 where the prediction is right, else 0."""
        labels = _aligned(labels, output)
        if output.shape[-1] == 1:
            guess, truth = output > (0 if self.kind == "logits" else 0.5), labels > 0
        else:
            sparse = len(labels.shape) < len(output.shape)
            guess = keras.ops.argmax(output, axis=-1)
            truth = labels if sparse else keras.ops.argmax(labels, axis=-1)
        return keras.ops.cast(keras.ops.equal(guess, truth), "float32")

    def within_five(self, labels: Tensor, output: Tensor) -> Tensor:
        """1 where fewer than five classes seem likelier than the right one."""
        labels = _aligned(labels, output)
        if len(labels.shape) == len(output.shape):
            labels = keras.ops.argmax(labels, axis=-1)
        chosen = keras.ops.one_hot(labels, output.shape[-1], dtype=output.dtype)
        own = keras.ops.sum(chosen * output, axis=-1, keepdims=True)
        return keras.ops.cast(keras.ops.sum(output > own, axis=-1) < 5, "float32")

    def check(self, labels: np.ndarray, shape: Sequence[int]) -> None:
        """Refuses labels that do not fit an output of this shape."""
        width, size = shape[-1], int(np.prod(labels.shape[1:]))
        if size == np.prod(shape[1:]):
            fits = bool(np.all((labels >= 0) & (labels <= 1)))
            expected = "from 0 to 1"
        else:
            in_range = np.isin(labels, range(width)).all()
            fits = bool(size == np.prod(shape[1:-1]) and in_range)
            expected = f"class numbers from 0 to {width - 1}"
        if not fits:
            raise ValueError(
                f"Cross-entropy on an output of shape {(None, *shape[1:])} needs "
                f"labels that are {expected}, but they have shape {labels.shape} and "
                f"values from {labels.min()} to {labels.max()}. Check the labels, or "
                "give another loss with `loss=` or by compiling the model."
            )


def _aligned(labels: Tensor, output: Tensor) -> Tensor:
    """Labels of the output's shape, or integers with one axis fewer."""
    if output.shape[-1] == 1 or tuple(labels.shape[1:]) == tuple(output.shape[1:]):
        shaped = keras.ops.reshape(labels, keras.ops.shape(output))
        return keras.ops.cast(shaped, output.dtype)
    shaped = keras.ops.reshape(labels, keras.ops.shape(output)[:-1])
    return keras.ops.cast(shaped, "int32")


class Objective:
    """The loss of each example on its own.

    Args:
        structure: The model's structure.
        examples: Labelled data. A few examples show what the outputs are.
        loss: Anything that `Model.compile` takes as a loss. None means the
            model's compiled loss or, without one, cross-entropy.
    """

    def __init__(self, structure: Structure, examples: Examples, loss: Any = None):
        self._structure, self._examples = structure, examples
        model, weights = structure.model, None
        if loss is None and model.compiled:
            loss, weights = model.loss, model.get_compile_config().get("loss_weights")
        self._weights = per_output(structure, weights, "loss weights")
        self._losses = (
            self._cross_entropies
            if loss is None
            else [_unreduced(each) for each in per_output(structure, loss, "losses")]
        )

    def labels(self, chunk: Chunk) -> list[np.ndarray]:
        """A chunk's labels, checked, one array for each output."""
        if chunk.labels is None:
            raise ValueError("A loss needs labels. Pass the data as `(x, y)` pairs.")
        network = self._structure.network
        labels = per_output(self._structure, chunk.labels, "labels")
        for loss, y, tensor in zip(self._losses, labels, network.outputs, strict=True):
            if (
                isinstance(loss, CrossEntropy)
                and None not in network.specs[tensor].shape
            ):
                loss.check(y, network.specs[tensor].shape)
        return labels

    def loss(self, labels: Sequence[Tensor], outputs: Sequence[Tensor]) -> Tensor:
        """The loss of each example, [examples]."""
        terms = zip(self._losses, self._weights, labels, outputs, strict=True)
        return sum(
            _per_example(loss(y, _widened(output))) * (1 if weight is None else weight)
            for loss, weight, y, output in terms
            if loss is not None
        )

    def totals(self, labels: Sequence[Tensor], outputs: Sequence[Tensor]) -> Tensor:
        """The sums over examples of the loss and of the first output's accuracy."""
        correct = self._cross_entropies[0].correct(labels[0], outputs[0])
        both = (self.loss(labels, outputs), _per_example(correct))
        return keras.ops.stack(
            [keras.ops.sum(keras.ops.cast(x, "float32")) for x in both]
        )

    def top5_total(self, labels: Sequence[Tensor], outputs: Sequence[Tensor]) -> Tensor:
        """The sum over examples of the first output's top-5 accuracy."""
        found = self._cross_entropies[0].within_five(labels[0], outputs[0])
        return keras.ops.sum(_per_example(found))

    @functools.cached_property
    def _cross_entropies(self) -> list[CrossEntropy]:
        structure = self._structure
        return [
            CrossEntropy(
                probability_kind(structure, self._examples, tensor) or "logits"
            )
            for tensor in structure.network.outputs
        ]


def per_output(structure: Structure, value: Any, what: str) -> list[Any]:
    """Spreads one value, a list or a dict over the outputs, as Keras does."""
    network = structure.network
    count = len(network.outputs)
    if isinstance(value, Mapping):
        names = (
            sorted(network.root.result)
            if isinstance(network.root.result, Mapping)
            else [network.makers[t].path.split("/")[0] for t in network.outputs]
        )
        if set(value) <= set(names):
            return [value.get(name) for name in names]
        raise ValueError(f"The {what} are for {list(value)}, not for {names}.")
    values = list(value) if isinstance(value, list | tuple) else [value] * count
    if len(values) != count:
        raise ValueError(f"The model has {count} output(s) but {len(values)} {what}.")
    return values


def _unreduced(loss: Any) -> Loss | None:
    if loss is None:
        return None
    function = keras.losses.get(loss)
    if not isinstance(function, keras.losses.Loss):

        def on_equal_ranks(labels: Tensor, output: Tensor) -> Tensor:
            if len(labels.shape) < len(output.shape) and output.shape[-1] == 1:
                labels = keras.ops.expand_dims(labels, -1)
            return function(keras.ops.cast(labels, output.dtype), output)

        return on_equal_ranks
    return lambda labels, output: function.call(
        keras.ops.cast(labels, output.dtype), output
    )


def _widened(output: Tensor) -> Tensor:
    # A float32 output is not cast: Keras keeps a softmax's logits on the tensor.
    narrow = keras.backend.standardize_dtype(output.dtype) in ("float16", "bfloat16")
    return keras.ops.cast(output, "float32") if narrow else output


def _per_example(values: Tensor) -> Tensor:
    if not len(values.shape):
        raise ValueError(
            "The loss gives one number for a whole batch. Scores need one for each "
            "example: leave the batch axis unreduced."
        )
    axes = tuple(range(1, len(values.shape)))
    return keras.ops.mean(values, axis=axes) if axes else values


class SelfLabelled(Objective):
    """A loss for data with no labels, against the model's own predictions.

    A regression's own values would give no gradient, so they get seeded noise.
    """

    def __init__(
        self, structure: Structure, examples: Examples, outputs: Sequence[Output]
    ):
        losses = [
            "mse" if x.kind == "regression" else CrossEntropy(x.kind) for x in outputs
        ]
        super().__init__(structure, examples, losses)
        self._outputs, self._rng = outputs, np.random.default_rng(0)

    def labels(self, chunk: Chunk) -> list[np.ndarray]:
        values = self._structure.network.predict(chunk.inputs)
        return list(map(self._label, self._outputs, map(as_array, values)))

    def _label(self, output: Output, x: np.ndarray) -> np.ndarray:
        if output.kind == "regression":
            return x + output.spread * self._rng.standard_normal(x.shape, np.float32)
        return (
            x.argmax(axis=-1) if output.is_multiclass else (x > 0.5).astype(np.float32)
        )
