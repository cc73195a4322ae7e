"""`finetune()`: wins back accuracy after `prune()`, with the full model as teacher."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from unitprune.backend import random_states
from unitprune.graph.groups import discovery
from unitprune.graph.groups.structure import Structure
from unitprune.graph.surgery import shrink
from unitprune.graph.tracing import tracer
from unitprune.inputs import sampling
from unitprune.inputs.examples import Chunk, Examples
from unitprune.methods.evaluation import judge, sanity
from unitprune.methods.task.description import Task
from unitprune.oneshot.call import Result
from unitprune.training import feed, tuning
from unitprune.utils import checks

_NOT_BETTER = "Fine-tuning did not improve {}, so the model is as it was before."


@random_states.preserved()
def finetune(
    result: Result,
    data: Any,
    *,
    epochs: int = 3,
    batch_size: int = 64,
    learning_rate: float = tuning.LEARNING_RATE,
    steps_per_epoch: int | None = None,
    validation_data: Any = None,
    metric: Any = None,
    mixed_precision: bool = False,
    check_scaling: bool = True,
    seed: int = 8,
) -> Result:
    """Returns a result whose model has trained to follow the full one.

    A tenth of the data, at most 512 examples, is held out. If the trained model is no
    better there, or is worse on `validation_data`, the result has the model as it was
    given. Both models in `result` are left untouched. Frozen layers train too, apart
    from frozen batch norm, and are frozen again afterwards.

    Args:
        result: From `prune`.
        data: As `Model.fit` takes it, best augmented. Labels help, but are optional.
        epochs: The passes over the data.
        batch_size: The data is batched anew to this.
        learning_rate: Adam's peak, after a short warm-up and before a cosine decay.
        steps_per_epoch: Needed for a generator or an endless dataset.
        validation_data: Labelled examples on which the report gives `metric`.
        metric: As for `prune`.
        mixed_precision: Whether to multiply in bfloat16, where that can be faster.
        check_scaling: As for `prune`. It stays off if it was off there.
        seed: For the order of the examples.
    """
    if not isinstance(result, Result):
        raise ValueError(
            f"`result` must be one result of `prune()`, got {type(result).__name__}."
        )
    if keras.backend.backend() != "tensorflow":
        raise ValueError("`finetune` needs KERAS_BACKEND=tensorflow.")
    checks.integers(1, epochs=epochs, batch_size=batch_size)
    checks.optional_integers(1, steps_per_epoch=steps_per_epoch)
    checks.non_negative(learning_rate=learning_rate)
    checks.booleans(mixed_precision=mixed_precision)
    checks.seed(seed)
    examples = Examples(result.original, data)
    feed.require_end(examples, isinstance(data, Iterator), steps_per_epoch)
    validation = judge.open_validation(result.original, validation_data)
    full, _ = discovery.open_model(result.original, examples)
    most_read = steps_per_epoch and max(epochs * steps_per_epoch * batch_size, 100)
    held_out = sampling.hold_out(examples, result.origin.fitted, most_read)
    first = examples.head(batch_size)
    sanity.require_finite(first)
    # New labels are better evidence than what `prune` may have had.
    has_labels = validation is not None or first.labels is not None
    kinds = result.origin.outputs if has_labels else [x.kind for x in result.outputs]
    # The held-out examples are a random sample, even of sorted data.
    is_enough = held_out.size >= sanity.FEWEST_EXAMPLES
    sample = Examples(full.model, held_out) if is_enough else examples
    check_scaling = check_scaling and result.origin.check_scaling
    task = judge.checked_task(full, sample, validation, kinds, check_scaling)
    judge_of = judge.Judge(task, held_out, validation, metric)
    loss = tuning.DistillationLoss(task, first if _uses_labels(task, first) else None)
    student = discovery.find_groups(tracer.trace_like(result.model, full.network))
    held = sampling.Seen.of(held_out, result.origin.fitted.seed)
    batches = feed.Batches(
        result.model, examples, loss.targets, batch_size, steps_per_epoch, held
    )
    steps = epochs * batches.steps
    tuned = tuning.distil(
        student, loss, batches.dataset(seed), steps, learning_rate, mixed_precision
    )
    judgement = judge_of(tuned.network)
    failure = _failure(student, tuned, loss, held_out)
    if failure or _is_worse(judgement.changes, judge_of.changes(student.network)):
        tuned, judgement = shrink.copy(student), judge_of(student.network)
        failure = _NOT_BETTER.format(failure or "the metric on the validation data")
    report = result.report.judged_anew(
        judgement, f"then {steps:,} steps of fine-tuning", failure
    )
    return dataclasses.replace(
        result, model=tuned.model, report=report, outputs=task.outputs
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
    gains = loss.on(given, held_out) - loss.on(tuned, held_out)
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
