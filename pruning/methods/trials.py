"""Loss and accuracy: of a model as it is, and as it would be after a cut."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from unitprune.graph import backend
from unitprune.graph.backend import Tensor
from unitprune.graph.examples import Chunk, Examples
from unitprune.graph.flow import along
from unitprune.graph.network import Node
from unitprune.graph.structure import Group, Keep, Structure
from unitprune.methods import masks, repair
from unitprune.methods.objective import Objective


class Evaluator:
    """Evaluates a model with the weights it has at the time. It compiles once."""

    def __init__(self, structure: Structure, objective: Objective) -> None:
        network = structure.network
        self._size, self._objective = network.chunk_size(), objective

        def totals(batch: Any) -> Tensor:
            inputs, labels = batch
            outputs = network.run(network.feed(inputs), network.outputs)
            return objective.totals(labels, outputs)

        self._totals = backend.compiled(totals)

    def __call__(self, examples: Examples) -> tuple[float, float]:
        """The loss and the accuracy, each a mean over the examples."""
        count, totals = 0, np.zeros(2)
        for chunk in examples.chunks(self._size, "evaluating"):
            found = self._totals((chunk.inputs, self._objective.labels(chunk)))
            totals += keras.ops.convert_to_numpy(found)
            count += chunk.size
        loss, accuracy = require_finite(totals / count).tolist()
        return loss, accuracy


def require_finite(figures: np.ndarray) -> np.ndarray:
    """Refuses a loss that is NaN or infinite."""
    if not np.isfinite(figures).all():
        raise ValueError(
            "The loss is not finite. Check the model's weights and the data for NaN "
            "and infinity; if training led here, lower `lr`."
        )
    return figures


class Ladder(NamedTuple):
    """Ever deeper cuts, each to be tried with the same repairs.

    Attributes:
        cuts: The units that stay. Each cut removes all that the last one did.
        repairs: For each repair, the groups' means, or None for no repair.
    """

    cuts: Sequence[Keep]
    repairs: Sequence[repair.Means | None]


class _Rung(NamedTuple):
    """The arguments of the compiled functions for one cut."""

    dropped: Any
    lives: list[Tensor]
    shifts: list[list[Tensor]]


class Trials:
    """Evaluates cuts of some groups without changing the model.

    For each chunk of examples, what comes before the groups' consumers runs once.
    The first consumers run once too: a deeper cut subtracts from their products
    only what its further units gave. Only the layers after them run for every
    cut. Memory is that of one chunk, however much data there is.
    """

    def __init__(
        self, structure: Structure, groups: Iterable[Group], objective: Objective
    ) -> None:
        self._structure, self._objective = structure, objective
        network = structure.network
        self._consumers = structure.consumers_of(groups)
        changing = network.downstream(self._consumers)
        self._first = [
            node
            for node in self._consumers
            if network.makers[node.inputs[0]] not in changing
        ]
        self._later = [node for node in self._consumers if node not in self._first]
        read = {t for node in changing - set(self._first) for t in node.inputs}
        self._cached = sorted(
            t
            for t in {*read, *network.outputs}
            if network.makers.get(t) not in changing
        )
        self._start = backend.compiled(self._run_start)
        self._drop = backend.compiled(self._run_drop)
        self._finish = backend.compiled(self._run_finish)

    def evaluate(
        self,
        sets: Sequence[Examples],
        ladders: Sequence[Ladder],
        on_examples: Callable[[int], None] = lambda count: None,
    ) -> list[np.ndarray]:
        """For each ladder, the loss and accuracy as [sets, cuts, repairs, 2].

        `on_examples` is told of each number of examples that are done.
        """
        rungs = [self._rungs(ladder) for ladder in ladders]
        counts = np.zeros((len(sets), 1, 1, 1))
        totals = [
            np.zeros((len(sets), len(x.cuts), len(x.repairs), 2)) for x in ladders
        ]
        for index, examples in enumerate(sets):
            for chunk in examples.chunks(self._structure.network.chunk_size()):
                self._add_chunk(chunk, rungs, [total[index] for total in totals])
                counts[index] += chunk.size
                on_examples(chunk.size)
        return [require_finite(total / counts) for total in totals]

    def _add_chunk(
        self, chunk: Chunk, ladders: list[list[_Rung]], totals: list[np.ndarray]
    ) -> None:
        labels = _tensors(self._objective.labels(chunk))
        cached, sources, whole = self._start(chunk.inputs)
        for rungs, total in zip(ladders, totals, strict=True):
            products = whole
            for rung, row in zip(rungs, total, strict=True):
                if rung.dropped:
                    products = self._drop((sources, products), rung.dropped)
                found = self._finish(
                    (cached, products, labels), rung.lives, rung.shifts
                )
                row += keras.ops.convert_to_numpy(found)

    def _rungs(self, ladder: Ladder) -> list[_Rung]:
        structure, cuts = self._structure, np.array(ladder.cuts)
        before = masks.current(structure)
        steps = np.concatenate([before[None], cuts[:-1]]) & ~cuts
        dropped = [_places(steps[:, self._ids(node)]) for node in self._first]
        shifts = [
            repair.mean_shifts(structure, means, before & ~cuts) if means else {}
            for means in ladder.repairs
        ]

        def shift(found: dict[Node, np.ndarray], node: Node, index: int) -> np.ndarray:
            kernel = structure.linear(node).kernel
            values = found[node][index] if node in found else np.zeros(kernel.shape[-1])
            return values.astype(kernel.dtype)

        return [
            _Rung(
                _tensors([each[i] for each in dropped] if steps[i].any() else []),
                _tensors([cuts[i, self._ids(node)] for node in self._later]),
                _tensors([[shift(s, n, i) for n in self._consumers] for s in shifts]),
            )
            for i in range(len(cuts))
        ]

    def _ids(self, consumer: Node) -> np.ndarray:
        return self._structure.units[consumer.inputs[0]].ids

    def _run_start(self, inputs: list[Tensor]) -> Any:
        """The unchanging tensors, and the first consumers' inputs and products."""
        network = self._structure.network
        wanted = [node.inputs[0] for node in self._first]
        values = network.run(network.feed(inputs), [*wanted, *self._cached])
        linears = map(self._structure.linear, self._first)
        sources = values[: len(wanted)]
        products = [x.apply(source) for x, source in zip(linears, sources, strict=True)]
        return values[len(wanted) :], sources, products

    def _run_drop(self, batch: Any, dropped: Any) -> list[Tensor]:
        """Takes from each product what the input channels in `dropped` gave."""
        (sources, products), results = batch, []
        for node, x, product, places in zip(
            self._first, sources, products, dropped, strict=True
        ):
            linear, safe = self._structure.linear(node), keras.ops.maximum(places, 0)
            rows = keras.ops.take(linear.kernel, safe, axis=-2)
            rows = rows * keras.ops.cast(places >= 0, rows.dtype)[:, None]
            results.append(
                product - linear.apply(keras.ops.take(x, safe, linear.axis), rows)
            )
        return results

    def _run_finish(self, batch: Any, lives: Any, shifts: Any) -> Tensor:
        """The sums of loss and accuracy for each repair, [repairs, 2]."""
        cached, products, labels = batch
        known = dict(zip(self._cached, cached, strict=True))
        return keras.ops.stack(
            [
                self._objective.totals(
                    labels, self._outputs(known, products, lives, each)
                )
                for each in shifts
            ]
        )

    def _outputs(
        self, known: Any, products: Any, lives: Any, shifts: Any
    ) -> list[Tensor]:
        structure, network = self._structure, self._structure.network
        live = dict(zip(self._later, lives, strict=True))
        shift = dict(zip(self._consumers, shifts, strict=True))

        def complete(node: Node, product: Tensor) -> Tensor:
            linear, dtype = structure.linear(node), network.specs[node.outputs[0]].dtype
            total = keras.ops.cast(linear.add_bias(product, shift[node]), dtype)
            return linear.activation(total)

        def call(node: Node, xs: list[Tensor]) -> list[Tensor]:
            if node not in live:
                return node(xs)
            linear = structure.linear(node)
            rows = keras.ops.cast(live[node], linear.kernel.dtype)
            kernel = linear.kernel.value * along(rows, -2, len(linear.kernel.shape))
            return [complete(node, linear.apply(xs[0], kernel))]

        first = {
            node.outputs[0]: complete(node, product)
            for node, product in zip(self._first, products, strict=True)
        }
        return network.run({**known, **first}, network.outputs, call)


def _places(flags: np.ndarray) -> np.ndarray:
    """Where each row is True. Rows are filled up with -1, so one trace serves all."""
    found = np.full((len(flags), max(1, flags.sum(axis=1).max())), -1, np.int32)
    for row, flag in zip(found, flags, strict=True):
        row[: flag.sum()] = np.flatnonzero(flag)
    return found


def _tensors(structure: Any) -> Any:
    return keras.tree.map_structure(keras.ops.convert_to_tensor, structure)
