"""The one description of a model's task: its outputs, their losses and their labels."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from unitprune.backend import sequence_masks
from unitprune.backend.tensors import Tensor, as_array, to_numpy
from unitprune.graph.execution import tolerance
from unitprune.graph.execution.network import Network
from unitprune.graph.groups.structure import Structure
from unitprune.inputs.examples import Chunk, Examples
from unitprune.methods.task import by_output, evidence, labels, losses, weighting
from unitprune.methods.task.by_output import Compiled
from unitprune.methods.task.outputs import KINDS, Output
from unitprune.utils import checks

# Outputs are described from this many examples, or from two chunks if that is fewer.
_EXAMPLES_TO_DESCRIBE_BY = 256


class Targets(NamedTuple):
    """A batch's labels and sample weights, by the index of each output with any."""

    labels: Mapping[int, Tensor]
    weights: Mapping[int, Tensor]


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """What a model is for. It holds for every pruned copy of that model too.

    Attributes:
        network: The full model.
        outputs: In Keras's flat order.
        compiled: What each output was compiled with.
    """

    network: Network
    outputs: Sequence[Output]
    compiled: Sequence[Compiled]

    @functools.cached_property
    def order(self) -> list[int]:
        """The outputs' indices, in the order in which the user declared them."""
        return by_output.declared_order(self.network)

    @functools.cached_property
    def losses(self) -> list[keras.Loss | None]:
        """The compiled losses or, if there are none, the usual ones."""
        given = [each.loss for each in self.compiled]
        if any(loss is not None for loss in given):
            return [None if x is None else losses.as_object(x) for x in given]
        return list(map(losses.usual_loss, self.outputs))

    def of_copy(self, copy: Structure) -> "Task":
        """The same task, with a copy of the model in the full one's place."""
        outputs = []
        for output, tensor in zip(self.outputs, copy.network.outputs, strict=True):
            source = output.source and dataclasses.replace(
                output.source, tensor=evidence.scores_behind(copy, tensor) or tensor
            )
            outputs.append(dataclasses.replace(output, tensor=tensor, source=source))
        return Task(copy.network, outputs, self.compiled)

    def targets(self, chunk: Chunk) -> Targets:
        """A chunk's labels and weights, checked."""
        if chunk.labels is None:
            raise ValueError("A loss needs labels. Pass the data as `(x, y)` pairs.")
        found = _labels_by_output(self.network, self.compiled, chunk.labels)
        weights = {i: w for i, w in self.weights(chunk).items() if i in found}
        for index, given in found.items():
            output = self.outputs[index]
            found[index] = labels.checked_labels(
                given,
                output,
                self.network.specs[output.tensor].shape,
                self.compiled[index].loss,
                functools.partial(self._counting, chunk, index, weights.get(index)),
            )
        return Targets(found, weights)

    def weights(self, chunk: Chunk) -> dict[int, np.ndarray]:
        """A chunk's sample weights, checked, by the index of their output."""
        spread = by_output.spread(self.network, chunk.weights, "sample weights")
        return {
            index: labels.checked_weights(weights)
            for index, weights in enumerate(spread)
            if weights is not None
        }

    def _counting(
        self, chunk: Chunk, index: int, weights: np.ndarray | None
    ) -> np.ndarray | None:
        mask = None
        if self.outputs[index].tensor in self.network.masked:
            mask = self.mask(index, self.network.predict(chunk.inputs)[index])
        factors = [to_numpy(x) for x in (mask, weights) if x is not None]
        if not factors:
            return None
        fullest = max(factors, key=np.ndim)
        return to_numpy(weighting.position_weights(fullest, *factors)) > 0

    def mask(self, index: int, values: Tensor) -> Tensor | None:
        """The Keras mask on an output's values: False at padded steps."""
        is_masked = self.outputs[index].tensor in self.network.masked
        return sequence_masks.mask_of(values) if is_masked else None

    def example_losses(self, targets: Targets, values: Sequence[Tensor]) -> Tensor:
        """The loss of each example on its own, [examples], without penalties."""
        terms = [
            self.compiled[index].loss_weight
            * losses.example_losses(
                loss,
                targets.labels[index],
                values[index],
                self.mask(index, values[index]),
                targets.weights.get(index),
            )
            for index, loss in enumerate(self.losses)
            if loss is not None and index in targets.labels
        ]
        if not terms:
            raise ValueError(
                "No output has both labels and a loss. Compile the model with a loss, "
                "and give labels for the outputs that it names."
            )
        return sum(terms)


class SelfLabelled(Task):
    """A task for data with no labels, whose targets are the model's own predictions.

    A regression's own values would give no gradient, so they get seeded noise.
    """

    @classmethod
    def of(cls, task: Task) -> "SelfLabelled":
        """The same outputs, each with its usual loss."""
        return cls(task.network, task.outputs, [Compiled()] * len(task.outputs))

    @functools.cached_property
    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(0)

    def targets(self, chunk: Chunk) -> Targets:
        found = {}
        for index, values in enumerate(self.network.predict(chunk.inputs)):
            output = self.outputs[index]
            if output.classifies:
                found[index] = to_numpy(output.decisions(values))
            elif output.kind != "discrete":
                noise = self._rng.standard_normal(tuple(values.shape), np.float32)
                found[index] = as_array(values) + output.spread * noise
        return Targets(found, self.weights(chunk))


def describe(
    structure: Structure,
    examples: Examples | None,
    kinds: Any = None,
    loss: Any = None,
) -> Task:
    """Works out a model's task.

    Args:
        structure: The model's structure.
        examples: Some data, with or without labels.
        kinds: The user's word: one of `KINDS`, or a list or dict of them by output.
        loss: Anything that `Model.compile` takes, in place of the compiled loss.
    """
    network = structure.network
    compiled = [
        dataclasses.replace(each, loss=losses.resolve(each.loss))
        for each in by_output.compiled(network, loss)
    ]
    chunk, found = _evidence_chunk(network, compiled, examples)
    scores = [evidence.scores_behind(structure, t) for t in network.outputs]
    tensors = [tensor for tensor in scores if tensor is not None]
    run = functools.cache(lambda: run_in_chunks(network, chunk, tensors))
    outputs = []
    kinds = by_output.spread(network, kinds, "`outputs`")
    for index, name in enumerate(by_output.output_names(network)):
        kind, tensor, described = kinds[index], scores[index], None
        if kind is not None and kind not in KINDS:
            raise ValueError(checks.unknown("kind of output", kind, KINDS))
        if tensor is not None:
            described = evidence.Evidence(
                evidence.final_activation(structure, tensor),
                network.specs[tensor].shape,
                compiled[index],
                found.get(index),
                functools.partial(lambda t: as_array(run()[tensors.index(t)]), tensor),
            ).output(name, tensor, None if kind == "discrete" else kind)
        own = network.outputs[index]
        if described is None or tensor != own:
            described = Output(name, "discrete", tensor=own, source=described)
        outputs.append(described)
    return Task(network, outputs, compiled)


def describing_size(network: Network) -> int:
    """How many examples a model's outputs are described by."""
    return min(_EXAMPLES_TO_DESCRIBE_BY, 2 * network.chunk_size())


def _evidence_chunk(
    network: Network,
    compiled: Sequence[Compiled],
    examples: Examples | None,
) -> tuple[Chunk, dict[int, np.ndarray]]:
    """Some examples, and their labels by output."""
    if examples is None:
        return Chunk(tolerance.random_probe(network), None), {}
    chunk = examples.head(describing_size(network))
    if chunk.labels is None:
        return chunk, {}
    try:
        return chunk, _labels_by_output(network, compiled, chunk.labels)
    except ValueError:  # Whatever needs these labels refuses them in its turn.
        return chunk, {}


def run_in_chunks(
    network: Network, chunk: Chunk, tensors: Sequence[int]
) -> list[np.ndarray]:
    """Some tensors' values for a few examples, which may be too many to run at once."""
    by_chunk = [
        list(map(to_numpy, network.run(network.feed(each.inputs), tensors)))
        for each in Examples(network.model, chunk).chunks(network.chunk_size())
    ]
    return [np.concatenate(each) for each in zip(*by_chunk, strict=True)]


def _labels_by_output(
    network: Network, compiled: Sequence[Compiled], given: Any
) -> dict[int, np.ndarray]:
    """As in Keras, labels may be given for only the outputs that have a loss."""
    flat = keras.tree.flatten(given)
    with_loss = [i for i, each in enumerate(compiled) if each.loss is not None]
    if len(flat) == len(with_loss) < len(compiled) and not isinstance(given, Mapping):
        return dict(zip(with_loss, flat, strict=True))
    spread = by_output.spread(network, given, "labels")
    if not keras.tree.is_nested(given):
        # One array is for the first output, and for auxiliary ones of its shape.
        shapes = [network.specs[tensor].shape for tensor in network.outputs]
        first = shapes[by_output.declared_order(network)[0]]
        spread = [given if shape == first else None for shape in shapes]
    return {index: each for index, each in enumerate(spread) if each is not None}
