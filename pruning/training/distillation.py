"""A loss that follows a teacher: Hinton et al. 2015, "Distilling the Knowledge"."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras

from unitprune import backend
from unitprune.backend import keras_internals, sequence_masks
from unitprune.backend.tensors import Tensor
from unitprune.graph.execution.network import Network
from unitprune.graph.groups import discovery
from unitprune.graph.tracing import tracer
from unitprune.inputs.signature import graph_ends
from unitprune.methods.task import by_output, weighting
from unitprune.methods.task.description import Task, describe
from unitprune.methods.task.outputs import Output
from unitprune.training import distribution, kernels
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
        self._task_loss: Any = None
        self._undo = contextlib.ExitStack()
        self._used = False
        self._pairs = _paired_outputs(teacher, model, keys)

    @property
    def is_ignored(self) -> bool:
        """Whether it is on, but no step has used it."""
        return self._task_loss is not None and not self._used

    def enable(self, on: bool) -> None:
        """Turns it on or off, from the next step."""
        if on == (self._task_loss is not None):
            return
        if on:
            self._task_loss = self._model.compute_loss
            self._undo = keras_internals.patch(self._model, compute_loss=self._loss)
        else:
            self._task_loss = None
            self._undo.close()
        self._model.make_train_function(force=True)

    def _loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, *more: Any, **named: Any
    ) -> Tensor:
        loss = self._task_loss(x, y, y_pred, *more, **named)
        if named.get("training", more[1] if len(more) > 1 else True) is False:
            return loss
        self._used = True
        with kernels.fastest(self._teacher), backend.no_gradients():
            teacher_outputs = keras.tree.flatten(self._teacher(x, training=False))
        student_outputs = keras.tree.flatten(y_pred)
        weights = named.get("sample_weight", more[0] if more else None)
        distances = [
            keras.ops.mean(
                pair.distances(
                    teacher_outputs, student_outputs, weights, self._temperature
                )
            )
            for pair in self._pairs
        ]
        penalties = sum(
            keras.ops.cast(keras.ops.sum(each), "float32")
            for each in self._model.losses
        )
        teacher_loss = sum(distances) / len(distances) + penalties
        # Each replica's loss is its share of the whole.
        share = keras.ops.cast(
            teacher_loss / distribution.replicas(self._model), loss.dtype
        )
        return (1 - self._hardness) * loss + self._hardness * share


class _Numbered(NamedTuple):
    """An output, with its position in Keras's flat order."""

    position: int
    output: Output


@dataclasses.dataclass(frozen=True)
class _Pair:
    """An output of the teacher, and the student's that follows it."""

    teacher: _Numbered
    student: _Numbered
    student_network: Network

    def distances(
        self,
        teacher_outputs: Sequence[Tensor],
        student_outputs: Sequence[Tensor],
        weights: Any,
        temperature: float,
    ) -> Tensor:
        """Each example's distance. Either model may give logits or probabilities."""
        teacher, student = self.teacher.output, self.student.output
        reference = keras.ops.stop_gradient(teacher_outputs[self.teacher.position])
        values = student_outputs[self.student.position]
        common = Output(student.name, _common_kind(teacher, student, values.shape[-1]))
        distances = common.distance(
            teacher.scores(reference) if teacher.classifies else reference,
            student.scores(values) if student.classifies else values,
            temperature,
        )
        network = self.student_network
        is_masked = student.tensor in network.masked
        mask = sequence_masks.mask_of(values) if is_masked else None
        weights = by_output.spread(network, weights, "sample weights")
        return weighting.example_means(distances, mask, weights[self.student.position])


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
    teacher_task, student_task = _described(teacher), _described(student)
    # Recipes name a model's only output as they please.
    if len(teacher_task.outputs) == len(student_task.outputs) == 1:
        keys = None
    of_teacher, of_student = _chosen(teacher_task, keys), _chosen(student_task, keys)
    expected, found = (
        _shapes(teacher_task, of_teacher),
        _shapes(student_task, of_student),
    )
    if [shape[-1:] for shape in expected] != [shape[-1:] for shape in found]:
        raise ValueError(
            f"the teacher's outputs have shapes {expected}, and the model's {found}."
        )
    return [
        _Pair(reference, own, student_task.network)
        for reference, own in zip(of_teacher, of_student, strict=True)
        if own.output.kind != "discrete"
    ]


def _shapes(task: Task, outputs: Sequence[_Numbered]) -> list[tuple[int, ...]]:
    return [task.network.specs[each.output.tensor].shape[1:] for each in outputs]


def _described(model: keras.Model) -> Task:
    """A model's task, from its graph and its loss: a recipe comes with no data."""
    shapes = [
        tuple(size or _PROBE_SIZE for size in x.shape[1:])
        for x in keras.tree.flatten(graph_ends(model)[0])
    ]
    return describe(discovery.find_groups(tracer.trace_at(model, shapes)), None)


def _chosen(task: Task, keys: Sequence[Any] | None) -> list[_Numbered]:
    """The outputs with these names or indices. Without any keys, all of them."""
    outputs = [_Numbered(*pair) for pair in enumerate(task.outputs)]
    by_name = {each.output.name: each for each in outputs}
    known: dict[Any, _Numbered] = {**dict(enumerate(outputs)), **by_name}
    for key in keys or ():
        if key not in known:
            raise ValueError(checks.unknown("output", key, by_name))
    return [known[key] for key in keys] if keys else outputs
