"""Fits any student to a teacher: checks the pair, and aligns their outputs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras

from unitprune.graph.groups import discovery
from unitprune.graph.groups.structure import Structure
from unitprune.graph.surgery import shrink
from unitprune.graph.tracing import tracer
from unitprune.inputs.signature import graph_ends, has_graph, input_names
from unitprune.methods.task import by_output, evidence
from unitprune.methods.task.description import Task
from unitprune.methods.task.outputs import Output

# By the teacher's kind of output and the student's last activation: what turns the
# student's values into that kind.
_CONVERSIONS: dict[tuple[str, str | None], Callable[[Any], Any]] = {
    ("softmax", "linear"): keras.ops.softmax,
    ("softmax", "log_softmax"): keras.ops.exp,
    ("sigmoid", "linear"): keras.ops.sigmoid,
    ("logits", "softmax"): Output("", "softmax").scores,
    ("binary_logits", "sigmoid"): Output("", "sigmoid").scores,
}
# A teacher's output of unknown kind holds the logits of what the student gives.
_LOGITS_OF = {"softmax": "logits", "sigmoid": "binary_logits"}


def require_same_ends(teacher: Structure, student: Structure) -> None:
    """Refuses a student whose inputs or outputs do not pair up with the teacher's."""
    both = teacher, student
    names = {
        "inputs": [input_names(each.model) for each in both],
        "outputs": [by_output.output_names(each.network) for each in both],
    }
    for what, (of_teacher, of_student) in names.items():
        if of_teacher != of_student and sorted(of_teacher) == sorted(of_student):
            raise ValueError(
                f"The teacher has the {what} {of_teacher}, and the student has them in "
                f"another order: {of_student}. Give both models the same order."
            )
    expected, found = map(_output_shapes, both)
    if expected != found:
        raise ValueError(
            f"The teacher's outputs are {', '.join(expected)}, but the student's are "
            f"{', '.join(found)}. Give the student the same outputs."
        )


def _output_shapes(structure: Structure) -> list[str]:
    specs = (structure.network.specs[tensor] for tensor in structure.network.outputs)
    return [
        f"{'float' if 'float' in x.dtype else 'discrete'} {(None, *x.shape[1:])}"
        for x in specs
    ]


@dataclasses.dataclass(frozen=True)
class Alignment:
    """Gives a student's outputs the teacher's form, as logits or as probabilities.

    Attributes:
        task: The teacher's task, with what the student tells about its outputs.
        conversions: For each output, a function of the student's values, or None.
    """

    task: Task
    conversions: Sequence[Callable[[Any], Any] | None]

    @classmethod
    def of(cls, task: Task, teacher: Structure, student: Structure) -> "Alignment":
        """Compares the models' last activations."""
        outputs = list(task.outputs)
        conversions: list[Callable[[Any], Any] | None] = []
        for index, tensor in enumerate(student.network.outputs):
            output = outputs[index]
            own = evidence.final_activation(student, tensor)
            if own == evidence.final_activation(teacher, output.tensor):
                conversions.append(None)
                continue
            if output.kind == "unknown" and own in _LOGITS_OF:
                output = dataclasses.replace(output, kind=_LOGITS_OF[own])
            outputs[index] = output
            conversions.append(_conversion(output, own))
        return cls(dataclasses.replace(task, outputs=outputs), conversions)

    def __call__(self, student: Structure) -> Structure:
        """A model with the converted outputs, on the student's own weights.

        A subclassed student, which has no graph to extend, is copied first.
        """
        if not any(self.conversions):
            return student
        if not has_graph(student.model):
            student = shrink.copy(student)
        inputs, outputs = graph_ends(student.model)
        converted = [
            convert(x) if convert else x
            for convert, x in zip(
                self.conversions, keras.tree.flatten(outputs), strict=True
            )
        ]
        model = keras.Model(inputs, keras.tree.pack_sequence_as(outputs, converted))
        return discovery.find_groups(tracer.trace_like(model, student.network))


def _conversion(output: Output, activation: str | None) -> Callable[[Any], Any] | None:
    conversion = _CONVERSIONS.get((output.kind, activation))
    is_other_family = activation in _LOGITS_OF and activation != output.kind
    if output.classifies and is_other_family and conversion is None:
        raise ValueError(
            f"The teacher's output {output.name!r} is taken as {output.kind}, but the "
            f"student's ends in a {activation}. Give the student the teacher's last "
            "activation, or none."
        )
    return conversion
