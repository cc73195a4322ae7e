"""A loss that follows a teacher: Hinton et al. 2015, "Distilling the Knowledge"."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from unitprune import checks
from unitprune.graph.backend import Tensor
from unitprune.graph.signature import has_graph
from unitprune.methods.distance import Output
from unitprune.training import kernels

_TINY = 1e-30


def divergence(teacher: Tensor, student: Tensor, temperature: float) -> Tensor:
    """T² · KL(teacher ‖ student) of logits [..., classes], for each position."""
    p, q = (tf.nn.log_softmax(x / temperature) for x in (teacher, student))
    return temperature**2 * tf.reduce_sum(tf.exp(p) * (p - q), axis=-1)


class Distillation:
    """Makes a model's `compute_loss` give `(1 - hardness) · task + hardness · KL`.

    Args:
        model: The student.
        teacher: A model with the same outputs.
        hardness: The teacher's share of the loss. Regularisers keep their weight.
        temperature: Divides the logits.
        keys: The outputs to compare, by name or index. None means all.
        outputs: What those are. None takes them all for a classifier's.
    """

    def __init__(
        self,
        model: keras.Model,
        teacher: keras.Model,
        hardness: float,
        temperature: float,
        keys: Sequence[Any] | None,
        outputs: Sequence[Output] | None = None,
    ) -> None:
        if not isinstance(teacher, keras.Model) or teacher is model:
            raise ValueError(
                "the teacher must be another Keras model than the one that trains, "
                "such as a copy that is loaded from the same file."
            )
        self._model, self._teacher, self._keys = model, teacher, keys
        self._hardness, self._temperature = hardness, temperature
        self._outputs = outputs
        self._plain: Any = None
        self._used = False
        if has_graph(model) and has_graph(teacher):
            ends = (
                m.outputs if isinstance(m, keras.Sequential) else m.output
                for m in (teacher, model)
            )
            self._pairs(*ends)

    @property
    def is_ignored(self) -> bool:
        """Whether it is on, but no step has used it."""
        return self._plain is not None and not self._used

    def enable(self, on: bool) -> None:
        """Turns it on or off, from the next step."""
        if on == (self._plain is not None):
            return
        if on:
            self._plain, self._model.compute_loss = self._model.compute_loss, self._loss
        else:
            self._model.compute_loss, self._plain = self._plain, None
        self._model.make_train_function(force=True)

    def _loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, *more: Any, **named: Any
    ) -> Tensor:
        loss = self._plain(x, y, y_pred, *more, **named)
        if named.get("training", more[1] if len(more) > 1 else True) is False:
            return loss
        self._used = True
        with kernels.fastest(self._teacher):
            pairs = self._pairs(self._teacher(x, training=False), y_pred)
        gaps = [tf.reduce_mean(self._gap(i, *pair)) for i, pair in enumerate(pairs)]
        penalties = sum(
            tf.cast(tf.reduce_sum(each), tf.float32) for each in self._model.losses
        )
        # Each replica's loss is its share of the whole.
        extra = (
            sum(gaps) / len(gaps) + penalties
        ) / tf.distribute.get_strategy().num_replicas_in_sync
        return (1 - self._hardness) * loss + self._hardness * tf.cast(extra, loss.dtype)

    def _gap(self, index: int, taught: Tensor, learnt: Tensor) -> Tensor:
        taught = tf.stop_gradient(taught)
        if self._outputs is None:
            logits = _logits(self._teacher, taught), _logits(self._model, learnt)
            return divergence(*logits, self._temperature)
        output = self._outputs[index]
        p, q = map(output.scores, (taught, learnt))
        if output.kind == "regression":
            return tf.square(p - q) / 2
        if output.kind == "sigmoid":
            p, q = _two_classes(p), _two_classes(q)
        return divergence(p, q, self._temperature)

    def _pairs(self, teacher: Any, student: Any) -> list[tuple[Tensor, Tensor]]:
        sides = [keras.tree.flatten(side) for side in (teacher, student)]
        # Recipes name a model's only output as they please.
        if self._keys and max(map(len, sides)) > 1:
            sides = [
                [_pick(model, outputs, key) for key in self._keys]
                for model, outputs in ((self._teacher, teacher), (self._model, student))
            ]
        taught, learnt = ([tuple(x.shape[1:]) for x in side] for side in sides)
        if [shape[-1:] for shape in taught] != [shape[-1:] for shape in learnt]:
            raise ValueError(
                f"the teacher's outputs have shapes {taught}, and the model's {learnt}."
            )
        return list(zip(*sides, strict=True))


def _pick(model: keras.Model, outputs: Any, key: Any) -> Tensor:
    flat = keras.tree.flatten(outputs)
    named = (
        dict(outputs)
        if isinstance(outputs, Mapping)
        else dict(zip(getattr(model, "output_names", ()), flat, strict=False))
    )
    known = {**dict(enumerate(flat)), **named}
    if key not in known:
        raise ValueError(checks.unknown("output", key, named))
    return known[key]


def _two_classes(logit: Tensor) -> Tensor:
    return tf.stack([tf.zeros_like(logit), logit], axis=-1)


def _logits(model: keras.Model, output: Tensor) -> Tensor:
    """Logits [..., classes], also of a model that ends in a softmax or a sigmoid."""
    x = tf.cast(output, tf.float32)
    last = getattr(model.layers[-1], "activation", None)
    if last is keras.activations.sigmoid and len(getattr(model, "outputs", [x])) == 1:
        return tf.math.log(tf.stack([1 - x, x], axis=-1) + _TINY)
    if x.shape[-1] == 1:
        return _two_classes(x)
    sums_to_one = tf.reduce_all(tf.abs(tf.reduce_sum(x, axis=-1) - 1) < 2e-2)
    is_softmax = sums_to_one & (tf.reduce_min(x) >= 0)
    return tf.where(is_softmax, tf.math.log(tf.where(is_softmax, x + _TINY, 1.0)), x)
