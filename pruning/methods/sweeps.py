"""Loss and accuracy as they would be after a cut, with no change to the model."""

import concurrent.futures
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from unitprune import backend
from unitprune.backend.tensors import Tensor
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.structure import Group, Keep, Structure
from unitprune.inputs.examples import Examples
from unitprune.methods.evaluation.altered import run_altered
from unitprune.methods.evaluation.evaluator import loss_and_accuracy, require_finite
from unitprune.methods.evaluation.metrics import Batch
from unitprune.methods.repair import mean, patterns
from unitprune.methods.repair import registry as repairs
from unitprune.methods.statistics.cache import Statistics
from unitprune.methods.task.description import Targets, Task

# Refitted kernels that are held at once. More take another pass over the data.
_KERNEL_BYTES = 512 * 2**20


class CutSeries(NamedTuple):
    """Ever deeper cuts, each to be tried with the same repairs.

    Attributes:
        cuts: The units that stay. Each cut removes all that the last one did.
        repairs: The names of the repairs.
    """

    cuts: Sequence[Keep]
    repairs: Sequence[str]


class _Cut(NamedTuple):
    """One cut with the repairs that leave kernels alone, as compiled arguments.

    Attributes:
        dropped: For each first consumer, the inputs that go since the last cut.
        kept_inputs: For each later consumer, True for the inputs that stay.
        shifts: For each repair, the shift of each consumer's bias.
        totals: For each repair, views [sets, 2] of the results that it gives. It is
            empty if another series's cut gives them all.
    """

    dropped: Any
    kept_inputs: list[Tensor]
    shifts: list[list[Tensor]]
    totals: list[list[np.ndarray]]


class _Refitted(NamedTuple):
    """One cut with new kernels, and a view [sets, 2] of its results."""

    kernels: list[Tensor]
    shifts: list[Tensor]
    totals: np.ndarray


class CutEvaluator:
    """Evaluates cuts of some groups.

    For each chunk of examples, what comes before the groups' consumers runs once.
    Unless they are refitted, the first consumers run once too: a deeper cut
    subtracts from their products only what its further units gave. Only the layers
    after them run for every cut. Memory does not grow with the data.
    """

    def __init__(
        self, structure: Structure, groups: Iterable[Group], task: Task
    ) -> None:
        self._structure, self._task = structure, task
        self._metrics = loss_and_accuracy(task)
        self._consumers = structure.consumers_of(groups)
        self._cached = structure.network.unchanged(self._consumers)
        self._first = [
            n for n in self._consumers if not n.host and n.inputs[0] in self._cached
        ]
        self._later = [node for node in self._consumers if node not in self._first]
        self._start = backend.compiled(self._run_start)
        self._drop = backend.compiled(self._run_drop)
        self._finish = backend.compiled(self._run_finish)
        self._refitted = backend.compiled(self._run_refitted)

    def evaluate(
        self,
        statistics: Statistics,
        sets: Sequence[Examples],
        all_series: Sequence[CutSeries],
        on_examples: Callable[[float], None] = lambda count: None,
    ) -> list[np.ndarray]:
        """For each series, the loss and accuracy as [sets, cuts, repairs, 2].

        `on_examples` is told of each number of examples that are done.
        """
        totals = [
            np.zeros((len(sets), len(x.cuts), len(x.repairs), 2)) for x in all_series
        ]
        seen: dict[Any, list[list[np.ndarray]]] = {}
        prepared = [
            self._cuts(statistics, *pair, seen)
            for pair in zip(all_series, totals, strict=True)
        ]
        refits = self._refits(statistics, all_series, totals)
        size = sum(
            4 * np.prod(self._structure.linear(n).kernel.shape) for n in self._consumers
        )
        at_once = max(1, _KERNEL_BYTES // int(size))
        count = sum(len(x.cuts) * len(_kernel_columns(x)) for x in all_series)
        passes = max(1, math.ceil(count / at_once))
        for number in range(passes):
            refitted = list(itertools.islice(refits, at_once))
            unrefitted = [] if number else prepared
            for index, examples in enumerate(sets):
                for chunk in examples.chunks(self._even_chunk_size(examples)):
                    labels = _tensors(self._task.targets(chunk))
                    self._add(index, chunk.inputs, labels, unrefitted, refitted)
                    on_examples(chunk.size / passes)
        sizes = np.reshape([examples.size() for examples in sets], (-1, 1, 1, 1))
        return [require_finite(total / sizes) for total in totals]

    def _even_chunk_size(self, examples: Examples) -> int:
        """A short last chunk would cost as many calls as a full one, so none is."""
        chunks = max(1, round(examples.size() / self._structure.network.chunk_size()))
        return math.ceil(examples.size() / chunks)

    def _add(
        self,
        index: int,
        inputs: list[np.ndarray],
        labels: Any,
        all_series: list[list[_Cut]],
        refitted: list[_Refitted],
    ) -> None:
        """Adds one chunk of set number `index` to the totals."""
        cached, whole = self._start(inputs)

        def run_series(prepared: list[_Cut]) -> None:
            products = whole
            for cut in prepared:
                if cut.dropped:
                    products = self._drop((cached, products), cut.dropped)
                if not cut.totals:
                    continue
                found = self._finish(
                    (cached, products, labels), cut.kept_inputs, cut.shifts
                )
                for views, each in zip(cut.totals, found, strict=True):
                    for total in views:
                        total[index] += np.asarray(each)

        # The calls are too short to fill the cores, so two series go at once.
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            list(pool.map(run_series, all_series))
        for cut in refitted:
            found = self._refitted((cached, labels), cut.kernels, cut.shifts)
            cut.totals[index] += keras.ops.convert_to_numpy(found)

    def _cuts(
        self, statistics: Statistics, series: CutSeries, totals: np.ndarray, seen: Any
    ) -> list[_Cut]:
        """Prepares a series. Scorers often agree on a cut, which `seen` remembers."""
        columns = [
            i for i in range(len(series.repairs)) if i not in _kernel_columns(series)
        ]
        cuts, before = np.array(series.cuts), statistics.keep
        ids = self._structure.input_ids
        steps = np.concatenate([before[None], cuts[:-1]]) & ~cuts
        dropped = [_places(steps[:, ids(node)]) for node in self._first]
        means: dict[Node, np.ndarray] = {}
        if "mean" in series.repairs:
            cut = {
                g: m for g, m in statistics.means().items() if not cuts[-1, g.ids].all()
            }
            means = mean.mean_shifts(self._structure, cut, before & ~cuts)
        prepared = []
        for i in range(len(cuts) if columns else 0):
            shifts = {"none": {}, "mean": {node: x[i] for node, x in means.items()}}
            key = cuts[i].tobytes(), *(series.repairs[column] for column in columns)
            is_new = key not in seen
            views = seen.setdefault(key, [[] for _ in columns])
            for same, column in zip(views, columns, strict=True):
                same.append(totals[:, i, column])
            prepared.append(
                _Cut(
                    _tensors([each[i] for each in dropped] if steps[i].any() else []),
                    _tensors([cuts[i, ids(node)] for node in self._later]),
                    [
                        self._shifts(shifts[series.repairs[column]])
                        for column in columns
                    ],
                    views if is_new else [],
                )
            )
        return prepared

    def _refits(
        self,
        statistics: Statistics,
        all_series: Sequence[CutSeries],
        totals: list[np.ndarray],
    ) -> Iterator[_Refitted]:
        linear = self._structure.linear
        for series, total in zip(all_series, totals, strict=True):
            cases = itertools.product(enumerate(series.cuts), _kernel_columns(series))
            for (index, keep), column in cases:
                kernels, shifts = repairs.compute(
                    series.repairs[column], statistics, keep
                )
                values = [
                    kernels.get(n, linear(n).kernel.value) for n in self._consumers
                ]
                results = total[:, index, column]
                yield _Refitted(_tensors(values), self._shifts(shifts), results)

    def _shifts(self, known: Any) -> list[Tensor]:
        """A shift for every consumer: zero where none is known."""
        shifts = []
        for node in self._consumers:
            kernel = self._structure.linear(node).kernel
            shift = known.get(node, np.zeros(kernel.shape[-1]))
            shifts.append(np.asarray(shift, kernel.dtype))
        return _tensors(shifts)

    def _run_start(self, inputs: list[Tensor]) -> Any:
        """The unchanging tensors, and the first consumers' products."""
        network = self._structure.network
        cached = network.run(network.feed(inputs), self._cached)
        known = dict(zip(self._cached, cached, strict=True))
        return known, [
            self._structure.linear(n).apply(known[n.inputs[0]]) for n in self._first
        ]

    def _run_drop(self, batch: Any, dropped: Any) -> list[Tensor]:
        """Takes from each product what the input channels in `dropped` gave."""
        known, products = batch
        results = []
        for node, product, places in zip(self._first, products, dropped, strict=True):
            linear, safe = self._structure.linear(node), keras.ops.maximum(places, 0)
            rows = keras.ops.take(linear.kernel.value, safe, axis=-2)
            rows = rows * keras.ops.cast(places >= 0, rows.dtype)[:, None]
            x = keras.ops.take(known[node.inputs[0]], safe, linear.axis)
            results.append(product - linear.apply(x, rows))
        return results

    def _run_finish(self, batch: Any, kept_inputs: Any, shifts: Any) -> list[Tensor]:
        """For each repair, the sums of loss and accuracy."""
        known, products, labels = batch
        structure, kernels = self._structure, {}
        for node, kept in zip(self._later, kept_inputs, strict=True):
            kernel = structure.linear(node).kernel
            kernels[node] = kernel.value * keras.ops.cast(kept, kernel.dtype)[:, None]
        # Pooling first serves all repairs, and leaves less to add and to rectify.
        chains = [patterns.rectified_pooling(structure, node) for node in self._first]
        products = [
            c[-1]([x])[0] if c else x for c, x in zip(chains, products, strict=True)
        ]
        found = []
        for each in shifts:
            shift, given = dict(zip(self._consumers, each, strict=True)), dict(known)
            for node, chain, product in zip(self._first, chains, products, strict=True):
                linear, tensor = structure.linear(node), [node, *chain][-1].outputs[0]
                total = linear.add_bias(product, shift[node])
                x = linear.activate(total, structure.network.specs[tensor].dtype)
                given[tensor] = chain[0]([x])[0] if len(chain) == 2 else x
            outputs = run_altered(structure, given, kernels, shift)
            found.append(self._totals(labels, outputs))
        return found

    def _totals(self, targets: Targets, outputs: Sequence[Tensor]) -> Tensor:
        """The loss and the accuracy, each times the number of examples."""
        batch = Batch(outputs, targets)
        (loss, size), (right, count) = (m.measure([], batch) for m in self._metrics)
        return keras.ops.stack([loss, right * keras.ops.divide_no_nan(size, count)])

    def _run_refitted(self, batch: Any, kernels: Any, shifts: Any) -> Tensor:
        known, labels = batch
        kernels, shifts = (
            dict(zip(self._consumers, x, strict=True)) for x in (kernels, shifts)
        )
        outputs = run_altered(self._structure, known, kernels, shifts)
        return self._totals(labels, outputs)


def _kernel_columns(series: CutSeries) -> list[int]:
    """The indices of the repairs that change kernels, and not just biases."""
    methods = (repairs.REPAIRS[name] for name in series.repairs)
    return [index for index, method in enumerate(methods) if method.changes_kernels]


def _places(flags: np.ndarray) -> np.ndarray:
    """Where each row is True. Rows are filled up with -1, so one trace serves all."""
    found = np.full((len(flags), max(1, flags.sum(axis=1).max())), -1, np.int32)
    for row, flag in zip(found, flags, strict=True):
        row[: flag.sum()] = np.flatnonzero(flag)
    return found


def _tensors(structure: Any) -> Any:
    return keras.tree.map_structure(keras.ops.convert_to_tensor, structure)
