"""The change in the loss when one unit is removed, measured for each unit in turn."""

import concurrent.futures
import functools
from typing import Any

import keras
import numpy as np

from unitprune import backend
from unitprune.backend.tensors import Tensor, as_array
from unitprune.graph.groups.structure import Group
from unitprune.methods.evaluation.altered import run_altered
from unitprune.methods.statistics.activations import Collector
from unitprune.utils import progress


def loss_changes(collector: Collector, group: Group, units: np.ndarray) -> np.ndarray:
    """The mean loss without each of these `units`, less the full model's, [width].

    What comes before the group's consumers runs once for each chunk of examples.
    """
    structure, task, examples = collector.structure, collector.task, collector.examples
    network, consumers = structure.network, structure.consumers[group]
    cached = network.unchanged(consumers)

    def start(inputs: list[Tensor]) -> dict[int, Tensor]:
        return dict(zip(cached, network.run(network.feed(inputs), cached), strict=True))

    def losses_without(batch: Any, unit: Tensor) -> Tensor:
        (known, targets), kernels = batch, {}
        for node in consumers:
            kernel = structure.linear(node).kernel
            stays = keras.ops.not_equal(structure.input_ids(node).astype("int32"), unit)
            kernels[node] = kernel.value * keras.ops.cast(stays, kernel.dtype)[:, None]
        return task.example_losses(targets, run_altered(structure, known, kernels, {}))

    run = backend.compiled(losses_without, structure.model.variables)
    totals, count = np.zeros(group.width), 0
    size = len(units) * examples.size()
    with progress.if_slow(f"removing units of {group.name}", size, "example") as bar:
        for _, chunk in examples.own_chunks(network.chunk_size(), ""):
            targets = keras.tree.map_structure(
                keras.ops.convert_to_tensor, task.targets(chunk)
            )
            without = functools.partial(run, (start(chunk.inputs), targets))
            full = as_array(without(np.int32(-1)))  # No unit has this id.
            ids = (group.start + units).astype(np.int32)
            for unit, losses in zip(units, _map(without, ids), strict=True):
                totals[unit] += np.sum(as_array(losses) - full, dtype=np.float64)
                bar.advance(chunk.size)
            count += chunk.size
    return examples.workers.total(totals) / examples.workers.total(np.array(count))


def _map(function: Any, values: np.ndarray) -> Any:
    """Two at a time on TensorFlow, where one call is too short to fill the cores."""
    if not backend.is_tensorflow():
        yield from map(function, values)
        return
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        yield from pool.map(function, values)
