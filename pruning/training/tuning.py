"""Fine-tunes a student for a short while, to follow its teacher."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np

from unitprune import backend
from unitprune.backend import sublayers
from unitprune.backend.tensors import Tensor, as_array
from unitprune.graph.groups.structure import Structure
from unitprune.graph.surgery import shrink
from unitprune.inputs.examples import Chunk, Examples
from unitprune.inputs.signature import graph_ends
from unitprune.methods.task import evidence, losses, weighting
from unitprune.methods.task.description import Targets, Task, run_in_chunks
from unitprune.training import batch_norm, kernels
from unitprune.training.hooks import AveragedWeights
from unitprune.training.loop import Loop

LEARNING_RATE = 3e-4
_TEMPERATURE = 3
_TEACHER_SHARE = 0.9  # Of the loss. The labels have the rest.
_WARM_UP_SHARE = 0.05


class DistillationLoss:
    """Each example's distance from the teacher, with a share of its labels' loss.

    Args:
        task: The teacher's task.
        labelled: Some examples, if their labels are to count. They set the scale of
            a regression's loss, which is in the labels' own units.
    """

    def __init__(self, task: Task, labelled: Chunk | None = None) -> None:
        self.task = task if labelled is None else _with_scaled_losses(task, labelled)
        self._uses_labels = labelled is not None
        self._outputs = [output.source or output for output in task.outputs]

    def targets(self, chunk: Chunk) -> Targets:
        """A chunk's sample weights, and its labels if they count."""
        labels = self.task.targets(chunk).labels if self._uses_labels else {}
        return Targets(labels, self.task.weights(chunk))

    def __call__(self, x: Any, targets: Targets, values: Sequence[Tensor]) -> Tensor:
        """The loss of each example. For a discrete output, `values` has its scores."""
        network, inputs = self.task.network, keras.tree.flatten(x)
        with kernels.fastest(network.model), backend.no_gradients():
            wanted = [output.tensor for output in self._outputs]
            references = network.run(network.feed(inputs), wanted)
        distances = [
            weighting.example_means(
                output.distance(
                    keras.ops.stop_gradient(teacher_output),
                    student_output,
                    _TEMPERATURE,
                ),
                network.unpadded(output.tensor, teacher_output, inputs),
                targets.weights.get(index),
            )
            for index, (output, teacher_output, student_output) in enumerate(
                zip(self._outputs, references, values, strict=True)
            )
            if output.kind != "discrete"
        ]
        distance = sum(distances[1:], distances[0]) / len(distances)
        if not self._uses_labels:
            return distance
        own = keras.ops.cast(self.task.example_losses(targets, values), distance.dtype)
        return _TEACHER_SHARE * distance + (1 - _TEACHER_SHARE) * own

    def evaluate(self, student: Structure, data: Chunk) -> np.ndarray:
        """A student's loss for each of some examples, in inference mode."""
        network = student.network
        tensors = [evidence.scores_behind(student, t) or t for t in network.outputs]

        def example_losses(batch: Any) -> Tensor:
            inputs, targets = batch
            return self(inputs, targets, network.run(network.feed(inputs), tensors))

        variables = [*student.model.variables, *self.task.network.model.variables]
        run = backend.compiled_if_reused(example_losses, variables)
        chunks = Examples(student.model, data).chunks(self.task.network.chunk_size())
        found = [run((chunk.inputs, self.targets(chunk))) for chunk in chunks]
        return np.concatenate(list(map(as_array, found)))


def _with_scaled_losses(task: Task, chunk: Chunk) -> Task:
    """Divides each regression's loss by what it is for other examples' predictions."""
    targets, compiled = task.targets(chunk), list(task.compiled)
    for index, labels in targets.labels.items():
        output, loss = task.outputs[index], task.losses[index]
        if output.kind == "discrete":
            compiled[index] = dataclasses.replace(compiled[index], loss=None)
        elif loss is not None and not output.classifies:
            (values,) = run_in_chunks(task.network, chunk, [output.tensor])
            others = np.random.default_rng(0).permutation(values)
            each = losses.example_losses(loss, labels, others, None, None)
            if (scale := float(as_array(each).mean())) > 0:
                weight = compiled[index].loss_weight / scale
                compiled[index] = dataclasses.replace(
                    compiled[index], loss_weight=weight
                )
    return dataclasses.replace(task, compiled=compiled)


def usual_schedule(peak: float, steps: int) -> Any:
    """A short warm-up, and then a cosine decay."""
    warm = max(1, round(_WARM_UP_SHARE * steps))
    return keras.optimizers.schedules.CosineDecay(
        0.0, max(1, steps - warm), warmup_target=float(peak), warmup_steps=warm
    )


def distil(
    student: Structure,
    loss: DistillationLoss,
    batches: Iterable[Any],
    steps: int,
    optimizer: keras.Optimizer,
    mixed_precision: bool = False,
    align: Callable[[Structure], Structure] = lambda student: student,
) -> Structure:
    """Trains a copy of the student, and returns it uncompiled.

    Args:
        student: It is left untouched.
        loss: What it minimises.
        batches: Endless batches, as for `Loop`.
        steps: How many updates to make.
        optimizer: A new one.
        mixed_precision: As for `Loop`.
        align: Gives a student's outputs the form that the teacher's have.
    """
    copy = shrink.copy(student)
    model = _with_scores(align(copy))
    restore = _unfreeze(copy.model)
    model.compile(optimizer, jit_compile=False)
    model.optimizer.build(model.trainable_weights)
    loop = Loop(
        model,
        loss,
        [AveragedWeights(steps)],
        mixed_precision,
        teacher=loss.task.network.model,
    )
    loop.run(batches, steps, "fine-tuning")
    batch_norm.Statistics(copy.network, lambda: batches, steps).fit()
    restore()
    return shrink.copy(copy)


def _with_scores(structure: Structure) -> keras.Model:
    """The model, with the scores behind each discrete output in that one's place."""
    network, model = structure.network, structure.model
    scores = [evidence.scores_behind(structure, t) or t for t in network.outputs]
    if scores == list(network.outputs):
        return model
    inputs, outputs = graph_ends(model)
    outputs = keras.tree.flatten(outputs)
    for index, tensor in enumerate(scores):
        maker = network.makers[tensor]
        if tensor in network.outputs:
            outputs[index] = outputs[network.outputs.index(tensor)]
        elif maker.scope or network.is_shared(maker):
            raise ValueError(
                f"Cannot fine-tune: an output is a discrete choice made from "
                f"{maker.path!r}, which is nested or shared. Prune and fine-tune the "
                "model without that choice, and add it afterwards."
            )
        else:
            outputs[index] = maker.layer.output
    return keras.Model(inputs, outputs)


def _unfreeze(model: keras.Model) -> Callable[[], None]:
    """Lets all but frozen batch norm train. Returns the function that undoes that."""
    layers = [layer for _, layer in sublayers.walk(model)]
    flags = [(each, each.trainable) for each in (*layers, *model.weights)]
    norm = keras.layers.BatchNormalization
    frozen = [
        layer for layer in layers if isinstance(layer, norm) and not layer.trainable
    ]
    for layer in layers:
        layer.trainable = layer not in frozen

    def restore() -> None:
        for each, flag in flags:  # From the outside in, as a flag sets those inside.
            each.trainable = flag

    return restore
