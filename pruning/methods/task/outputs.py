"""The kinds of output, and how far two models' outputs are apart. No labels needed."""

import dataclasses
import functools
from collections.abc import Sequence

import keras
import numpy as np
import scipy.special

from unitprune.backend.tensors import Tensor, as_array

# Each kind, with the distance that suits it.
KINDS = {
    "logits": "KL divergence after a softmax",
    "softmax": "KL divergence",
    "binary_logits": "KL divergence of each value after a sigmoid",
    "sigmoid": "KL divergence of each probability",
    "regression": "squared error over each value's variance",
    "unknown": "no loss or labels tell what it is, so its values and their order count",
    "discrete": "the distance of the scores that it is chosen by",
}
_SOFTMAX_KINDS, _SIGMOID_KINDS = ("logits", "softmax"), ("binary_logits", "sigmoid")
_TINY = 1e-30
_SIGMOID_MARGIN = 1e-7
# A trained classifier's logits spread about this far. Larger values of an unknown
# output are scaled down to it, or a regression's softmax would swamp its error.
_LOGIT_SPREAD = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Output:
    """One output of a model. Its last axis holds its classes, tags or quantities.

    Attributes:
        name: Its key, or its layer's name.
        kind: A key of `KINDS`.
        spread: The standard deviation of each quantity, where the kind needs it.
        tensor: Its tensor in the full model's network.
        source: For a discrete output such as an argmax, the scores behind it.
        picks_one: Whether a sigmoid's largest value is its one decision.
    """

    name: str
    kind: str
    spread: np.ndarray = dataclasses.field(default_factory=lambda: np.ones(1, "f"))
    tensor: int = -1
    source: "Output | None" = None
    picks_one: bool = False

    @property
    def is_multiclass(self) -> bool:
        """Whether its classes exclude each other."""
        return self.kind in _SOFTMAX_KINDS or self.picks_one

    @property
    def is_binary(self) -> bool:
        """Whether each value is a yes or a no of its own."""
        return self.kind in _SIGMOID_KINDS and not self.picks_one

    @property
    def classifies(self) -> bool:
        """Whether it is known to be a classifier's."""
        return self.is_multiclass or self.is_binary

    def scores(self, values: Tensor) -> Tensor:
        """A classifier's logits. Other values are in units of their spread."""
        x = with_last_axis(keras.ops.cast(values, "float32"))
        if self.kind == "softmax":
            return keras.ops.log(x + _TINY)
        if self.kind == "sigmoid":
            p = keras.ops.clip(x, _SIGMOID_MARGIN, 1 - _SIGMOID_MARGIN)
            return keras.ops.log(p) - keras.ops.log1p(-p)
        return x if self.classifies else x / keras.ops.convert_to_tensor(self.spread)

    def decisions(self, values: Tensor) -> Tensor:
        """The chosen class [..., 1], or for a binary output a 0 or 1 for each value."""
        x = with_last_axis(values)
        if self.is_binary:
            return keras.ops.cast(x > (0.5 if self.kind == "sigmoid" else 0), "int32")
        return keras.ops.cast(keras.ops.argmax(x, axis=-1), "int32")[..., None]

    def distance(
        self, reference: Tensor, values: Tensor, temperature: float = 1
    ) -> Tensor:
        """How far `values` are from the full model's, at each position.

        The squared error of an unknown output bounds the damage to a regression, and
        its KL divergence that to a classifier, so their sum is safe for both.
        """
        if self.kind == "discrete":
            differs = with_last_axis(keras.ops.not_equal(reference, values))
            return keras.ops.mean(keras.ops.cast(differs, "float32"), axis=-1)
        p, q = self.scores(reference), self.scores(values)
        if self.kind in _SOFTMAX_KINDS:
            return kl_divergence(p, q, temperature)
        if self.kind in _SIGMOID_KINDS:
            each = kl_divergence(_two_classes(p), _two_classes(q), temperature)
            return keras.ops.mean(each, axis=-1)
        error = keras.ops.mean(keras.ops.square(p - q), axis=-1) / 2
        if self.kind == "regression":
            return error
        scale = keras.ops.convert_to_tensor(self._to_logits)
        return error + kl_divergence(p * scale, q * scale, temperature)

    @functools.cached_property
    def _to_logits(self) -> np.ndarray:
        """The factor from an unknown output's `scores` to plausible logits."""
        typical = np.sqrt(np.square(self.spread).mean())
        return (self.spread / max(1, typical / _LOGIT_SPREAD)).astype(np.float32)

    def random_direction(self, values: Tensor, rng: np.random.Generator) -> np.ndarray:
        """A random change of `scores`, likely in the ways that the distance heeds.

        It has length 1 for every example, or the few on which the model is unsure
        would outweigh all others.
        """
        scores = as_array(self.scores(values))
        if self.kind in _SOFTMAX_KINDS:
            return _unit_length(_softmax_direction(scores, rng))
        noise = rng.standard_normal(scores.shape, np.float32)
        if self.kind in _SIGMOID_KINDS:
            p, not_p = scipy.special.expit(scores), scipy.special.expit(-scores)
            return _unit_length(noise * np.sqrt(p * not_p))
        if self.kind == "regression":
            return _unit_length(noise)
        as_logits = _softmax_direction(scores * self._to_logits, rng) * self._to_logits
        return _unit_length(_unit_length(as_logits) + _unit_length(noise))


def differentiable(outputs: Sequence[Output]) -> list[Output]:
    """The outputs, with each discrete one replaced by the scores behind it."""
    found = (each.source if each.kind == "discrete" else each for each in outputs)
    by_tensor = {each.tensor: each for each in found if each is not None}
    by_tensor.update({each.tensor: each for each in outputs if each.kind != "discrete"})
    return list(by_tensor.values())


def kl_divergence(teacher: Tensor, student: Tensor, temperature: float = 1) -> Tensor:
    """T² · KL(teacher ‖ student) of logits [..., classes], as in Hinton et al. 2015.

    `keras.distillation.LogitsDistillation` does not fit. It gives only a batch's mean,
    where masks, sample weights and the held-out check need each position's value. It
    also clips probabilities at 1e-7, so a class that the student has lost gets no
    gradient.
    """
    p, q = (keras.ops.log_softmax(x / temperature) for x in (teacher, student))
    return temperature**2 * keras.ops.sum(keras.ops.exp(p) * (p - q), axis=-1)


def with_last_axis(values: Tensor) -> Tensor:
    """An output with one number for each example becomes [examples, 1]."""
    return values[:, None] if len(values.shape) == 1 else values


def _two_classes(logits: Tensor) -> Tensor:
    return keras.ops.stack([keras.ops.zeros_like(logits), logits], axis=-1)


def _softmax_direction(logits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A sample whose covariance is the Fisher matrix of a softmax."""
    p = scipy.special.softmax(logits, axis=-1)
    change = rng.standard_normal(p.shape, np.float32) * np.sqrt(p)
    # The likeliest class's share of the sum is left out, so that it cancels exactly
    # even where its probability rounds to 1.
    top = p.argmax(axis=-1)[..., None]
    own = np.take_along_axis(change, top, axis=-1)
    np.put_along_axis(change, top, 0, axis=-1)
    np.put_along_axis(p, top, 0, axis=-1)
    change -= p * (own + change.sum(axis=-1, keepdims=True))
    np.put_along_axis(change, top, -change.sum(axis=-1, keepdims=True), axis=-1)
    return change


def _unit_length(change: np.ndarray) -> np.ndarray:
    axes = tuple(range(1, change.ndim))
    length = np.sqrt(np.square(change).sum(axis=axes, keepdims=True))
    return change / (length + np.float32(_TINY))
