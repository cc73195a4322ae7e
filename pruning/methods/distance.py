"""How far one model's outputs are from another's. It needs no labels."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import scipy.special

from unitprune import checks
from unitprune.graph.backend import Tensor
from unitprune.graph.examples import Examples
from unitprune.graph.structure import Structure

KINDS = {
    "logits": "KL divergence after a softmax",
    "softmax": "KL divergence",
    "sigmoid": "KL divergence of each probability",
    "regression": "squared error over each value's variance",
}
_TINY = 1e-30
_SIGMOID_MARGIN = 1e-7
_EXAMPLES_TO_JUDGE_BY = 64
# Classes compete on one scale, and quantities such as age and income do not.
_MOST_UNEVEN_LOGITS, _MOST_UNEVEN_IF_MANY, _MANY = 4, 20, 8


def _outputs(structure: Structure, examples: Examples) -> list[np.ndarray]:
    network = structure.network
    inputs = examples.first(min(_EXAMPLES_TO_JUDGE_BY, 4 * network.chunk_size())).inputs
    return [as_array(x) for x in network.predict(inputs)]


def as_array(x: Tensor) -> np.ndarray:
    """A tensor as a float32 array, which may share its memory."""
    return np.asarray(x).astype(np.float32, copy=False)


def probability_kind(
    structure: Structure, examples: Examples, tensor: int
) -> str | None:
    """Whether an output is "softmax" or "sigmoid" probabilities, or neither."""
    network = structure.network
    last = network.makers.get(structure.before_routing(tensor))
    facts = structure.facts[last] if last else None
    if facts and facts.activation in ("sigmoid", "softmax"):
        return facts.activation
    if facts and facts.linear:
        return None
    values = _outputs(structure, examples)[network.outputs.index(tensor)]
    if values.min() < 0 or values.max() > 1:
        return None
    return "softmax" if np.allclose(values.sum(-1), 1, atol=1e-2) else "sigmoid"


@dataclasses.dataclass(frozen=True)
class Output:
    """One output: its kind, a key of `KINDS`, and the spread of its values."""

    kind: str
    spread: np.ndarray

    @property
    def is_multiclass(self) -> bool:
        """Whether its last axis holds classes that exclude each other."""
        return self.kind in ("logits", "softmax")

    def scores(self, output: Tensor) -> Tensor:
        """Logits, or for a regression the values in units of their spread."""
        output = keras.ops.cast(output, "float32")
        if self.kind == "softmax":
            return keras.ops.log(output + _TINY)
        if self.kind == "sigmoid":
            p = keras.ops.clip(output, _SIGMOID_MARGIN, 1 - _SIGMOID_MARGIN)
            return keras.ops.log(p) - keras.ops.log1p(-p)
        return output / self.spread if self.kind == "regression" else output

    def log_probabilities(self, output: Tensor) -> np.ndarray:
        """With the classes along the last axis. A sigmoid gets an axis of two."""
        scores = as_array(self.scores(output)).astype(np.float64)
        if self.kind == "sigmoid":
            scores = np.stack([np.zeros_like(scores), scores], axis=-1)
        return scipy.special.log_softmax(scores, axis=-1)

    def distance(self, reference: Tensor, output: Tensor) -> float:
        """The mean over examples and positions."""
        if self.kind == "regression":
            gap = as_array(self.scores(output) - self.scores(reference))
            return float(np.square(gap).mean() / 2)
        p, q = map(self.log_probabilities, (reference, output))
        return float((np.exp(p) * (p - q)).sum(axis=-1).mean())

    def agreement(self, reference: Tensor, output: Tensor) -> float:
        """The share of equal decisions, or for a regression of variance explained."""
        if self.kind == "regression":
            return 1 - 2 * self.distance(reference, output)
        p, q = map(self.log_probabilities, (reference, output))
        return float(np.mean(p.argmax(axis=-1) == q.argmax(axis=-1)))

    def direction(self, output: Tensor, rng: np.random.Generator) -> np.ndarray:
        """A random change of `scores`, likely in the ways that the distance heeds.

        It has length 1 for every example, or the few on which the model is unsure
        would outweigh all others.
        """
        change = rng.normal(size=output.shape)
        if self.kind != "regression":
            p = np.exp(self.log_probabilities(output))
            if self.kind == "sigmoid":
                change *= np.sqrt(p.prod(axis=-1))
            else:
                change *= np.sqrt(p)
                change -= p * change.sum(axis=-1, keepdims=True)
        axes = tuple(range(1, change.ndim))
        length = np.sqrt(np.square(change).sum(axis=axes, keepdims=True))
        return (change / (length + _TINY)).astype(np.float32)


def find_outputs(
    structure: Structure, examples: Examples, kinds: Any = None
) -> list[Output]:
    """Says what each of a model's outputs is.

    Args:
        structure: The model's structure.
        examples: Some data. Labels, if it has any, help to tell.
        kinds: One of `KINDS`, or a list with one for each output, to overrule that.
    """
    network, values = structure.network, _outputs(structure, examples)
    given = kinds if isinstance(kinds, list | tuple) else [kinds] * len(values)
    if len(given) != len(values):
        raise ValueError(
            f"`outputs` has {len(given)} kinds for {len(values)} output(s)."
        )
    found = []
    for kind, tensor, x in zip(given, network.outputs, values, strict=True):
        if kind is not None and kind not in KINDS:
            raise ValueError(checks.unknown("kind of output", kind, KINDS))
        if not np.isfinite(x).all():
            raise ValueError(
                "The model's outputs on this data are not finite. Check its weights, "
                "and the data's scaling."
            )
        kind = kind or probability_kind(structure, examples, tensor)
        spread = x.reshape(-1, x.shape[-1] if x.ndim > 1 else 1).std(axis=0)
        if kind is None:
            labels = (
                examples.first(_EXAMPLES_TO_JUDGE_BY).labels
                if len(values) == 1
                else None
            )
            kind = (
                "logits" if _are_logits(structure, x, spread, labels) else "regression"
            )
        found.append(
            Output(kind, np.maximum(spread, 1e-3 * spread.max()) + (not spread.any()))
        )
    return found


def _are_logits(
    structure: Structure, x: np.ndarray, spread: np.ndarray, labels: Any
) -> bool:
    """Tells logits from a regression: by the loss, the labels, or else the values."""
    if x.ndim < 2 or x.shape[-1] == 1:
        return False
    model = structure.model
    loss = (
        model.loss if model.compiled and len(structure.network.outputs) == 1 else None
    )
    name = (
        loss
        if isinstance(loss, str)
        else getattr(loss, "name", getattr(loss, "__name__", ""))
    )
    if any(word in name.lower() for word in ("categorical", "kl")):
        return True
    if any(word in name.lower() for word in ("binary", "error", "huber", "mae", "mse")):
        return False
    if isinstance(labels, np.ndarray):
        same_shape = labels.shape[1:] == x.shape[1:]
        return bool(np.allclose(labels.sum(-1), 1)) if same_shape else True
    low, high = np.percentile(spread, (5, 95))
    # A map with the size of an image is more often an image than a segmentation.
    is_image = x.ndim > 2 and x.shape[-1] == 3
    most = _MOST_UNEVEN_IF_MANY if len(spread) >= _MANY else _MOST_UNEVEN_LOGITS
    return not is_image and bool(high <= most * low)


def total_distance(
    outputs: Sequence[Output], references: Sequence[Tensor], values: Sequence[Tensor]
) -> float:
    """The sum of the outputs' distances."""
    pairs = zip(outputs, references, values, strict=True)
    return sum(output.distance(old, new) for output, old, new in pairs)
