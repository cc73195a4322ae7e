"""Judges a copy of a model beside the full one, on examples that did not make it.

`prune`, `finetune` and `export` all end here.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from unitprune import backend
from unitprune.backend.tensors import Tensor, to_numpy
from unitprune.graph.execution.network import Network
from unitprune.graph.groups.structure import Structure
from unitprune.inputs import sampling
from unitprune.inputs.examples import Chunk, Examples
from unitprune.methods.evaluation import metric_choice, sanity
from unitprune.methods.evaluation.agreement import Agreement, Tally
from unitprune.methods.evaluation.evaluator import Evaluator, Runner
from unitprune.methods.evaluation.metrics import Batch
from unitprune.methods.task import weighting
from unitprune.methods.task.description import Task, describe, describing_size
from unitprune.methods.task.outputs import with_last_axis


@dataclasses.dataclass(frozen=True)
class MetricChange:
    """A metric on the validation data, for the full model and for a copy."""

    output: str
    name: str
    before: float
    after: float
    higher_is_better: bool | None

    @property
    def drop(self) -> float:
        """How much worse the copy is. Any change counts if the direction is unknown."""
        if self.higher_is_better is None:
            return abs(self.after - self.before)
        return (self.before - self.after) * (1 if self.higher_is_better else -1)

    def __str__(self) -> str:
        return (
            f"{self.name} of {self.output!r} goes from {self.before:.4g} to "
            f"{self.after:.4g}"
        )


@dataclasses.dataclass(frozen=True)
class Judgement:
    """What a copy of a model has lost.

    Attributes:
        agreements: One for each output, in the user's order.
        held_out: The number of examples that those were measured on.
        changes: Of each metric on the validation data, the first output's first.
        validated: The number of examples in that data.
    """

    agreements: tuple[Agreement, ...]
    held_out: int
    changes: tuple[MetricChange, ...] = ()
    validated: int = 0

    @property
    def metric_name(self) -> str | None:
        """The name of the first output's metric, if it was measured."""
        return next((change.name for change in self.changes), None)

    @property
    def first_metric(self) -> tuple[float | None, float | None]:
        """The first output's metric before and after, if it was measured."""
        return next(((x.before, x.after) for x in self.changes), (None, None))


def open_validation(model: keras.Model, data: Any) -> Examples | None:
    """The user's `validation_data`, which must have labels and an end."""
    if data is None:
        return None
    examples = Examples(model, data)
    if examples.first(1).labels is None:
        raise ValueError("`validation_data` needs labels. Pass it as `(x, y)` pairs.")
    examples.require_end("`validation_data`")
    return examples


def checked_task(
    structure: Structure,
    examples: Examples,
    validation: Examples | None,
    kinds: Any,
    check_scaling: bool,
) -> Task:
    """A model's task, once both kinds of data have been found plausible for it."""
    labelled = None
    if validation is not None:  # A random sample, since the data may be sorted.
        size = describing_size(structure.network)
        rows = sampling.draw(structure.model, validation, lambda _: size, 0)
        if not rows.size:
            raise ValueError("Every sample weight in `validation_data` is 0.")
        sanity.require_finite(rows)
        labelled = Examples(structure.model, rows)
    task = describe(structure, labelled or examples, kinds)
    if check_scaling:
        sanity.require_plausible(structure, task, examples)
    if check_scaling and labelled is not None:
        sanity.require_plausible(structure, task, labelled, "`validation_data`")
    return task


class Judge:
    """Compares copies of a task's model with it.

    Args:
        task: The full model's task.
        held_out: Examples that no copy is fitted on. They need no labels.
        validation: As from `open_validation`.
        metric: As for `prune`.
    """

    def __init__(
        self, task: Task, held_out: Chunk, validation: Examples | None, metric: Any
    ) -> None:
        self._task, self._held_out, self._validation = task, held_out, validation
        self._metrics, self._before = [], []
        if validation is not None:
            network = task.network
            chunk = validation.head(network.chunk_size())
            targets = keras.tree.map_structure(
                keras.ops.convert_to_tensor, task.targets(chunk)
            )
            batch = Batch(network.predict(chunk.inputs), targets)
            self._metrics = metric_choice.choose(task, batch, metric)
            self._before = Evaluator(network, task, self._metrics)(validation)

    def __call__(self, network: Network, runner: Runner | None = None) -> Judgement:
        """Judges a model, or what a `runner` computes in its place."""
        agreements = self.agreements(self._held_out, runner or runner_of(network))
        validated = 0 if self._validation is None else self._validation.size()
        changes = self.changes(network, runner)
        return Judgement(agreements, self._held_out.size, changes, validated)

    def changes(
        self, network: Network, runner: Runner | None = None
    ) -> tuple[MetricChange, ...]:
        """Just the metrics on the validation data."""
        if self._validation is None:
            return ()
        after = Evaluator(network, self._task, self._metrics, runner)(self._validation)
        outputs = self._task.outputs
        return tuple(
            MetricChange(outputs[m.index].name, m.name, old, new, m.higher_is_better)
            for m, old, new in zip(self._metrics, self._before, after, strict=True)
        )

    def agreements(
        self, data: Chunk | Examples, runner: Runner
    ) -> tuple[Agreement, ...]:
        """Just the agreement of each output, on any data."""
        tallies = list(map(Tally, self._task.outputs))
        for chunk, references, counting in self._references(data):
            found = zip(references, runner(chunk.inputs), counting, strict=True)
            for tally, tensors in zip(tallies, found, strict=True):
                tally.add(*map(to_numpy, tensors))
        return tuple(tallies[index].result() for index in self._task.order)

    def distances(self, data: Chunk, runners: Sequence[Runner]) -> np.ndarray:
        """Each runner's distance from the full model, summed over outputs and data."""
        totals = np.zeros(len(runners))
        for chunk, references, counting in self._references(data):
            for index, runner in enumerate(runners):
                terms = self._task.outputs, references, runner(chunk.inputs), counting
                for output, old, new, counts in zip(*terms, strict=True):
                    each = output.distance(old, keras.ops.convert_to_tensor(new))
                    totals[index] += to_numpy(each)[to_numpy(counts)].sum()
        return totals

    def _references(self, data: Chunk | Examples) -> Iterator[tuple[Chunk, Any, Any]]:
        network = self._task.network
        for chunk in Examples(network.model, data).chunks(network.chunk_size()):
            values, counting = self._run_full((chunk.inputs, self._task.weights(chunk)))
            yield chunk, values, counting

    @functools.cached_property
    def _run_full(self) -> Any:
        """Gives the full model's outputs, and True for the positions that count."""
        network = self._task.network

        def run(batch: Any) -> tuple[list[Tensor], list[Tensor]]:
            inputs, weights = batch
            values, counting = network.predict(inputs), []
            for index, (tensor, x) in enumerate(
                zip(network.outputs, values, strict=True)
            ):
                factors = network.unpadded(tensor, x, inputs), weights.get(index)
                positions = keras.ops.ones(keras.ops.shape(with_last_axis(x))[:-1])
                counting.append(weighting.position_weights(positions, *factors) > 0)
            return values, counting

        return backend.compiled_if_reused(run, network.model.variables)


def runner_of(network: Network) -> Runner:
    """Runs a network on a batch of inputs."""
    predict = backend.compiled_if_reused(network.predict, network.model.variables)
    return lambda inputs: list(map(to_numpy, predict(inputs)))
