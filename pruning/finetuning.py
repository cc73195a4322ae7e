"""`finetune()`: trains a pruned model, or any student, to follow its teacher."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from unitprune import backend
from unitprune.graph.groups import costs, discovery
from unitprune.graph.groups.structure import Structure
from unitprune.graph.surgery import planning, shrink
from unitprune.inputs import sampling
from unitprune.inputs.examples import Chunk, Examples
from unitprune.methods.evaluation import assessment, judge, sanity, timing
from unitprune.methods.task import students
from unitprune.methods.task.description import Task
from unitprune.oneshot.result import Origin, Result
from unitprune.reports.report import Figures, Report
from unitprune.training import feed, tuning
from unitprune.utils import checks

_NOT_BETTER = "Fine-tuning did not improve {}, so the model is as it was before."


@backend.library_call()
def finetune(
    student: Result | keras.Model,
    data: Any,
    *,
    teacher: keras.Model | None = None,
    epochs: int = 3,
    batch_size: int = 64,
    learning_rate: float = tuning.LEARNING_RATE,
    steps_per_epoch: int | None = None,
    validation_data: Any = None,
    metric: Any = None,
    outputs: Any = None,
    mixed_precision: bool = False,
    check_scaling: bool = True,
    seed: int = 8,
) -> Result:
    """Returns a result whose model has trained to follow the teacher.

    A tenth of the data, at most 512 examples, is held out. If the trained model is no
    better there, or is worse on `validation_data`, the result has the model as it was
    given. Student and teacher are left untouched. Frozen layers train too, apart
    from frozen batch norm, and are frozen again afterwards.

    Args:
        student: A result of `prune`, or any model with the teacher's inputs and
            outputs. Either of the two may give logits or probabilities.
        data: As `Model.fit` takes it, best augmented. Labels help, but are optional.
        teacher: For a result of `prune`, its full model unless another is given.
        epochs: The passes over the data.
        batch_size: The data is batched anew to this.
        learning_rate: Adam's peak, after a short warm-up and before a cosine decay.
        steps_per_epoch: Needed for a generator or an endless dataset.
        validation_data: Labelled examples on which the report gives `metric`.
        metric: As for `prune`.
        outputs: As for `prune`: what the teacher's outputs are.
        mixed_precision: Whether to multiply in bfloat16, where that can be faster.
        check_scaling: As for `prune`. It stays off if it was off there.
        seed: For the order of the examples.
    """
    model, teacher, pruned = _read_models(student, teacher)
    checks.integers(1, epochs=epochs, batch_size=batch_size)
    checks.optional_integers(1, steps_per_epoch=steps_per_epoch)
    checks.non_negative(learning_rate=learning_rate)
    checks.booleans(mixed_precision=mixed_precision)
    checks.seed(seed)
    examples = Examples(teacher, data)
    feed.require_end(examples, isinstance(data, Iterator), steps_per_epoch)
    validation = judge.open_validation(teacher, validation_data)
    full, _ = discovery.open_model(teacher, examples)
    given, _ = discovery.open_model(model, examples)
    students.require_same_ends(full, given)

    nothing_fitted = sampling.Seen(seed, np.zeros(0))
    origin = pruned.origin if pruned else Origin(nothing_fitted, outputs, check_scaling)
    most_read = steps_per_epoch and max(epochs * steps_per_epoch * batch_size, 100)
    held_out = sampling.hold_out(examples, origin.fitted, most_read)
    first = examples.head(batch_size)
    sanity.require_finite(first)
    if outputs is None:
        has_labels = validation is not None or first.labels is not None
        outputs = _known_outputs(pruned, has_labels)
    # The held-out examples are a random sample, even of sorted data.
    is_enough = held_out.size >= sanity.FEWEST_EXAMPLES
    sample = Examples(teacher, held_out) if is_enough else examples
    check_scaling = check_scaling and origin.check_scaling
    task = judge.checked_task(full, sample, validation, outputs, check_scaling)
    align = students.Alignment.of(task, full, given)
    task = align.task
    judge_of = judge.Judge(task, held_out, validation, metric)

    loss = tuning.DistillationLoss(task, first if _uses_labels(task, first) else None)
    held = sampling.Seen.of(held_out, origin.fitted.seed)
    batches = feed.Batches(
        model, examples, loss.targets, batch_size, steps_per_epoch, held
    )
    steps = epochs * batches.steps
    adam = keras.optimizers.Adam(tuning.usual_schedule(learning_rate, steps))
    tuned = tuning.distil(
        given, loss, batches.dataset(seed), steps, adam, mixed_precision, align
    )
    best, judgement, failure = _choose(given, tuned, align, loss, judge_of, held_out)
    step = f"{steps:,} steps of fine-tuning"
    if pruned is None:
        trained_on = batches.steps * batches.size
        report = _new_report(full, best, judgement, held_out, trained_on)
        plan = planning.plan_of(given, given.keep_all())
        pruned = Result(best.model, plan, report, teacher, task.outputs, origin)
    report = pruned.report.judged_anew(judgement, f"then {step}", failure)
    return dataclasses.replace(
        pruned, model=best.model, report=report, outputs=task.outputs
    )


def _read_models(
    student: Any, teacher: Any
) -> tuple[keras.Model, keras.Model, Result | None]:
    """The student, the teacher, and any earlier result for these two."""
    if teacher is not None and not isinstance(teacher, keras.Model):
        raise ValueError(
            f"`teacher` must be a Keras model, got {type(teacher).__name__}."
        )
    if isinstance(student, Result):
        if teacher is None or teacher is student.original:
            return student.model, student.original, student
        return student.model, teacher, None
    if not isinstance(student, keras.Model):
        raise ValueError(
            "`student` must be one result of `prune()` or a Keras model, got "
            f"{type(student).__name__}."
        )
    if teacher is None:
        raise ValueError(
            "A model needs a `teacher=` to follow. After `prune()`, pass its whole "
            "result, which knows the full model."
        )
    return student, teacher, None


def _known_outputs(earlier: Result | None, has_labels: bool) -> Any:
    """The kinds of output from an earlier result. New labels are better evidence."""
    if earlier is None:
        return None
    return earlier.origin.outputs if has_labels else [x.kind for x in earlier.outputs]


def _choose(
    given: Structure,
    tuned: Structure,
    align: students.Alignment,
    loss: tuning.DistillationLoss,
    judge_of: judge.Judge,
    held_out: Chunk,
) -> tuple[Structure, judge.Judgement, str | None]:
    """The trained student if it is better, or else a copy of the given one, and why."""
    before, after = align(given), align(tuned)
    failure = _failure(before, after, loss, held_out)
    if failure is None:
        judgement = judge_of(after.network)
        if not _is_worse(judgement.changes, judge_of.changes(before.network)):
            return tuned, judgement, None
        failure = "the metric on the validation data"
    return shrink.copy(given), judge_of(before.network), _NOT_BETTER.format(failure)


def _new_report(
    teacher: Structure,
    student: Structure,
    judgement: judge.Judgement,
    held_out: Chunk,
    trained_on: int,
) -> Report:
    """The report of a student that `prune` did not make from this teacher."""
    both = teacher, student
    fixed_batch = student.network.fixed_batch
    runtime = timing.Runtime(
        "keras", fixed_batch or assessment.usual_batch(teacher, held_out)
    )
    seconds = assessment.latencies(both, held_out, runtime)
    before, after = (
        Figures(*assessment.sizes(each), assessment.file_size(each), 1000 * time, None)
        for each, time in zip(both, seconds, strict=True)
    )
    return Report(
        model_name=teacher.model.name,
        asked=f"that {student.model.name!r} follow {teacher.model.name!r}",
        method="the student as it was given",
        before=before,
        after=after,
        batch_size=runtime.batch_size,
        judgement=judgement,
        fitted=trained_on,
        widths=(),
        uncounted=tuple(name for each in both for name in costs.uncounted(each)),
    )


def _uses_labels(task: Task, chunk: Chunk) -> bool:
    """Whether there are labels for an output that has a loss and a gradient."""
    return chunk.labels is not None and any(
        task.losses[index] is not None and task.outputs[index].kind != "discrete"
        for index in task.targets(chunk).labels
    )


def _failure(
    given: Structure, tuned: Structure, loss: tuning.DistillationLoss, held_out: Chunk
) -> str | None:
    """What did not improve by a standard error of the paired differences, if so."""
    gains = loss.evaluate(given, held_out) - loss.evaluate(tuned, held_out)
    error = gains.std(ddof=1) / np.sqrt(len(gains)) if len(gains) > 1 else np.inf
    if gains.mean() > error:
        return None
    return f"the loss on {held_out.size:,} held-out examples beyond chance"


def _is_worse(
    tuned: Sequence[judge.MetricChange], given: Sequence[judge.MetricChange]
) -> bool:
    """Whether any output's main metric, which is its first, has got worse."""
    rises: dict[str, float] = {}
    for new, old in zip(tuned, given, strict=True):
        rises.setdefault(new.output, new.drop - old.drop)
    return any(rise > 0 for rise in rises.values())
