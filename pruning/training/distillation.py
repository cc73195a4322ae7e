"""A loss that follows a teacher: Hinton et al. 2015, "Distilling the Knowledge"."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from unitprune.backend import keras_internals, sequence_masks
from unitprune.backend.tensors import Tensor
from unitprune.graph.execution.network import Network
from unitprune.graph.groups import discovery
from unitprune.graph.tracing import tracer
from unitprune.inputs.signature import graph_ends
from unitprune.methods.task import by_output, weighting
from unitprune.methods.task.description import Task, describe
from unitprune.methods.task.outputs import Output
from unitprune.training import kernels
from unitprune.utils import checks

# For an input size that a model leaves open, while its outputs are looked at.
_PROBE_SIZE = 64


class Distillation:
    """Makes a model's `compute_loss` give `(1 - hardness) · task + hardness · KL`.

    Args:
        model: The student.
        teacher: A model with the same outputs.
        hardness: The teacher's share of the loss. Regularisers keep their weight.
        temperature: Divides the logits.
        keys: The outputs to compare, by name or index. None means all.
    """

    def __init__(
        self,
        model: keras.Model,
        teacher: keras.Model,
        hardness: float,
        temperature: float,
        keys: Sequence[Any] | None,
    ) -> None:
        if not isinstance(teacher, keras.Model) or teacher is model:
            raise ValueError(
                "the teacher must be another Keras model than the one that trains, "
                "such as a copy that is loaded from the same file."
            )
        self._model, self._teacher = model, teacher
        self._hardness, self._temperature = hardness, temperature
        self._plain: Any = None
        self._undo = contextlib.ExitStack()
        self._used = False
        self._pairs = _paired_outputs(teacher, model, keys)

    @property
    def is_ignored(self) -> bool:
        """Whether it is on, but no step has used it."""
        return self._plain is not None and not self._used

    def enable(self, on: bool) -> None:
        """Turns it on or off, from the next step."""
        if on == (self._plain is not None):
            return
        if on:
            self._plain = self._model.compute_loss
            self._undo = keras_internals.patch(self._model, compute_loss=self._loss)
        else:
            self._plain = None
            self._undo.close()
        self._model.make_train_function(force=True)

    def _loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, *more: Any, **named: Any
    ) -> Tensor:
        loss = self._plain(x, y, y_pred, *more, **named)
        if named.get("training", more[1] if len(more) > 1 else True) is False:
            return loss
        self._used = True
        with kernels.fastest(self._teacher):
            references = keras.tree.flatten(self._teacher(x, training=False))
        values = keras.tree.flatten(y_pred)
        weights = named.get("sample_weight", more[0] if more else None)
        gaps = [
            tf.reduce_mean(
                pair.distances(references, values, weights, self._temperature)
            )
            for pair in self._pairs
        ]
        penalties = sum(
            tf.cast(tf.reduce_sum(each), tf.float32) for each in self._model.losses
        )
        # Each replica's loss is its share of the whole.
        extra = (
            sum(gaps) / len(gaps) + penalties
        ) / tf.distribute.get_strategy().num_replicas_in_sync
        return (1 - self._hardness) * loss + self._hardness * tf.cast(extra, loss.dtype)


@dataclasses.dataclass(frozen=True)
class _Pair:
    """An output of the teacher and one of the student, each with its flat index."""

    teacher: tuple[int, Output]
    student: tuple[int, Output]
    student_network: Network

    def distances(
        self,
        references: Sequence[Tensor],
        values: Sequence[Tensor],
        weights: Any,
        temperature: float,
    ) -> Tensor:
        """Each example's distance. Either side may hold logits or probabilities."""
        (theirs, teacher), (ours, student) = self.teacher, self.student
        reference, own = tf.stop_gradient(references[theirs]), values[ours]
        common = Output(student.name, _common_kind(teacher, student, own.shape[-1]))
        p, q = (
            output.scores(x) if output.classifies else x
            for output, x in ((teacher, reference), (student, own))
        )
        network = self.student_network
        mask = sequence_masks.mask_of(own) if student.tensor in network.masked else None
        weights = by_output.spread(network, weights, "sample weights")[ours]
        return weighting.example_means(
            common.distance(p, q, temperature), mask, weights
        )


def _common_kind(teacher: Output, student: Output, width: int) -> str:
    """What both are compared as. With no evidence, the recipe's word says logits."""
    known = student if student.kind != "unknown" else teacher
    if known.kind == "regression" and not teacher.classifies:
        return "regression"
    is_binary = known.is_binary or teacher.is_binary or width == 1
    return "binary_logits" if is_binary else "logits"


def _paired_outputs(
    teacher: keras.Model, student: keras.Model, keys: Sequence[Any] | None
) -> list[_Pair]:
    tasks = [_described(model) for model in (teacher, student)]
    sides = [list(enumerate(task.outputs)) for task in tasks]
    # Recipes name a model's only output as they please.
    if keys and max(map(len, sides)) > 1:
        sides = [[_pick(side, key) for key in keys] for side in sides]
    theirs, ours = (
        [task.network.specs[output.tensor].shape[1:] for _, output in side]
        for task, side in zip(tasks, sides, strict=True)
    )
    if [shape[-1:] for shape in theirs] != [shape[-1:] for shape in ours]:
        raise ValueError(
            f"the teacher's outputs have shapes {theirs}, and the model's {ours}."
        )
    pairs = (_Pair(a, b, tasks[1].network) for a, b in zip(*sides, strict=True))
    return [pair for pair in pairs if pair.student[1].kind != "discrete"]


def _described(model: keras.Model) -> Task:
    """A model's task, from its graph and its loss: a recipe comes with no data."""
    shapes = [
        tuple(size or _PROBE_SIZE for size in x.shape[1:])
        for x in keras.tree.flatten(graph_ends(model)[0])
    ]
    return describe(discovery.find_groups(tracer.trace_at(model, shapes)), None)


def _pick(outputs: list[tuple[int, Output]], key: Any) -> tuple[int, Output]:
    named = {output.name: (index, output) for index, output in outputs}
    known: dict[Any, tuple[int, Output]] = dict(enumerate(outputs))
    known.update(named)
    if key not in known:
        raise ValueError(checks.unknown("output", key, named))
    return known[key]
