"""Streams data through a network, for its units' moments and Taylor terms."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import scipy.sparse

from unitprune import backend
from unitprune.backend.tensors import Tensor, to_numpy
from unitprune.graph.groups import discovery
from unitprune.graph.groups.structure import Group, Structure
from unitprune.inputs.examples import Chunk, Examples
from unitprune.methods.statistics.gradients import gradients
from unitprune.methods.task import labels
from unitprune.methods.task.description import Task, describe


@dataclasses.dataclass(frozen=True)
class Moments:
    """A group's activations over examples and positions, each [taps, units]."""

    mean: np.ndarray
    variance: np.ndarray

    @property
    def l2norm(self) -> np.ndarray:
        """The mean of the squared activation."""
        return self.variance + np.square(self.mean)


@dataclasses.dataclass(frozen=True)
class Taylor:
    """First-order estimates of how an example's loss changes, each [units].

    They are means over examples, signed and absolute, for removing a unit (`rs`)
    and for replacing it with its mean (`mrs`). `squared_rs` is the mean square of
    the first, with positions summed and not averaged.
    """

    rs: np.ndarray
    abs_rs: np.ndarray
    mrs: np.ndarray
    abs_mrs: np.ndarray
    squared_rs: np.ndarray


class Collector:
    """Measures one model on one set of data, with the weights it has at the time.

    Results do not depend on how the data is batched. Each kind of pass is
    compiled once.
    """

    def __init__(self, structure: Structure, examples: Examples, loss: Any = None):
        self.structure, self.examples, self._loss = structure, examples, loss
        self._compiled: dict[Any, Callable[..., Any]] = {}

    @classmethod
    def of(cls, model: keras.Model, data: Any, loss: Any) -> "Collector":
        """For a user's model and their data."""
        examples = Examples(model, data)
        return cls(discovery.open_model(model, examples)[0], examples, loss)

    @functools.cached_property
    def task(self) -> Task:
        """The model's task, with the loss behind the Taylor terms."""
        return describe(self.structure, self.examples, loss=self._loss)

    def moments(self, groups: Sequence[Group]) -> dict[Group, Moments]:
        """The groups' moments, from one forward pass."""
        taps = _Taps(self.structure, groups)
        run = self._compile(self._tap_moments, taps.tensors)
        counts = np.zeros(len(taps.widths))
        sums = [np.zeros((2, width)) for width in taps.widths]
        for _, chunk in self.examples.own_chunks(
            self.structure.network.chunk_size(), "means"
        ):
            example_weights = _example_weights(chunk)
            for index, figures in enumerate(run(chunk.inputs)):
                mean, variance, positions = map(_float64, figures)
                weight = positions * example_weights
                sums[index] += np.einsum(
                    "e,keu->ku", weight, [mean, variance + mean**2]
                )
                counts[index] += weight.sum()
        add = self.examples.workers.total
        sums = [add(x) / (n or 1) for x, n in zip(sums, add(counts), strict=True)]
        found = {}
        for group in groups:
            mean, square = np.stack(taps.of(group, sums), axis=1)
            _require_finite(group, square)
            found[group] = Moments(mean, np.maximum(square - np.square(mean), 0))
        return found

    def taylor(self, moments: Mapping[Group, Moments]) -> dict[Group, Taylor]:
        """The groups' Taylor terms, from one forward and backward pass."""
        taps = _Taps(self.structure, list(moments))
        run = self._compile(self._tap_gradients, taps.tensors)
        count, sums = 0, {group: np.zeros((5, group.width)) for group in moments}
        for _, chunk in self.examples.own_chunks(
            self.structure.network.chunk_size(gradients=True), "scores"
        ):
            results = run((chunk.inputs, self.task.targets(chunk)))
            products, slopes = ([_float64(x) for x in xs] for xs in results)
            for group, total in sums.items():
                by_tap = np.array(taps.of(group, products))
                removal = -by_tap.sum(axis=0)
                gate = np.einsum("t,teu->eu", taps.positions(group), by_tap)
                restored = moments[group].mean[:, None] * taps.of(group, slopes)
                replacement = removal + restored.sum(axis=0)
                terms = removal, np.abs(removal), replacement, np.abs(replacement)
                total += [term.sum(axis=0) for term in (*terms, np.square(gate))]
            count += chunk.size
        add = self.examples.workers.total
        sums = {group: add(x) for group, x in sums.items()}
        count = int(add(np.array(count)))
        for group, total in sums.items():
            _require_finite(group, total)
        if not any(total.any() for total in sums.values()):
            raise ValueError(
                f"Every Taylor score of {', '.join(g.name for g in sums)} is zero: "
                "the loss does not depend on these units. Check that the model is "
                "trained and the data scaled for it, and that the loss suits its "
                "output."
            )
        return {group: Taylor(*total / count) for group, total in sums.items()}

    def _compile(self, method: Any, tensors: tuple[int, ...]) -> Callable[..., Any]:
        key = method.__name__, tensors
        if key not in self._compiled:
            self._compiled[key] = backend.compiled(
                functools.partial(method, tensors), self.structure.model.variables
            )
        return self._compiled[key]

    def _tap_moments(self, tensors: Sequence[int], inputs: list[Tensor]) -> Any:
        """For each tap, each example's mean, variance and unpadded positions."""
        network, found = self.structure.network, []
        activations = network.run(network.feed(inputs), tensors)
        for tensor, x in zip(tensors, activations, strict=True):
            valid = network.unpadded(tensor, x, inputs)
            x = keras.ops.moveaxis(x, self.structure.units[tensor].axis, -1)
            found.append(_example_moments(x, valid, keras.ops.shape(inputs[0])[0]))
        return found

    def _tap_gradients(self, tensors: Sequence[int], batch: Any) -> Any:
        """For each tap, each example's means over positions of a·g and of g."""
        inputs, targets = batch

        def loss(outputs: list[Tensor]) -> Tensor:
            return keras.ops.sum(self.task.example_losses(targets, outputs))

        outputs = self.structure.network.outputs
        return gradients(self.structure, inputs, loss, outputs, tensors)[:2]


class _Taps:
    """The tapped tensors of some groups, and the way from their axes to units."""

    def __init__(self, structure: Structure, groups: Sequence[Group]) -> None:
        self._structure = structure
        self.tensors = tuple(sorted({t for g in groups for t in structure.taps(g)}))
        self.widths = [len(structure.units[tensor].ids) for tensor in self.tensors]
        self._averages = {
            group: [
                (self.tensors.index(t), _average(group, structure.units[t].ids))
                for t in structure.taps(group)
            ]
            for group in groups
        }

    def positions(self, group: Group) -> list[float]:
        """How many values one unit has for one example, at each of a group's taps."""
        structure = self._structure
        return [
            structure.network.example_bytes(tap) / 4 / group.width
            for tap in structure.taps(group)
        ]

    def of(self, group: Group, values: Sequence[np.ndarray]) -> list[np.ndarray]:
        """From [rows, width] for every tensor to [rows, units] for a group's taps."""
        return [values[index] @ average for index, average in self._averages[group]]


def _example_moments(
    x: Tensor, valid: Tensor | None, examples: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, variance and count of each example's valid rows of `x` [..., units]."""
    weights = keras.ops.ones_like(x[..., :1], "float32")
    if valid is not None:
        extra = [None] * (len(x.shape) - len(valid.shape))
        weights *= keras.ops.cast(valid, "float32")[(..., *extra)]
    x = keras.ops.reshape(keras.ops.cast(x, "float32"), (examples, -1, x.shape[-1]))
    weights = keras.ops.reshape(weights, (examples, -1, 1))
    count = keras.ops.sum(weights, axis=1)

    def mean_of(values: Tensor) -> Tensor:
        counted = values if valid is None else values * weights
        return keras.ops.sum(counted, axis=1) / keras.ops.maximum(count, 1)

    mean = mean_of(x)
    return mean, mean_of(keras.ops.square(x - mean[:, None])), count[:, 0]


def _average(group: Group, ids: np.ndarray) -> scipy.sparse.csr_array:
    """The matrix that averages each unit's places on an axis, as after a flatten."""
    places = np.flatnonzero(group.holds(ids))
    units = ids[places] - group.start
    shares = 1 / np.bincount(units)[units]
    return scipy.sparse.csr_array((shares, (places, units)), (len(ids), group.width))


def _example_weights(chunk: Chunk) -> np.ndarray:
    """Each example's sample weight, as a mean over its outputs and positions."""
    given = (w for w in keras.tree.flatten(chunk.weights) if w is not None)
    each = [labels.checked_weights(w).reshape(chunk.size, -1).mean(1) for w in given]
    return np.mean(each, axis=0) if each else np.ones(chunk.size)


def _float64(x: Tensor) -> np.ndarray:
    return to_numpy(x).astype(np.float64)


def _require_finite(group: Group, values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise ValueError(
            f"The activations or the loss at {group.name!r} are not finite. Check "
            "the data and the weights for NaN and infinity."
        )
