"""Gradients at gates, which lie between a batch norm and its nonlinearity.

Molchanov et al. 2019, "Importance Estimation for Neural Network Pruning". A unit has
one gate, shared by all the layers that add to it.
"""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from unitprune import backend
from unitprune.backend.tensors import Tensor, as_array
from unitprune.graph.groups.structure import Group, Structure
from unitprune.methods.statistics.activations import Collector
from unitprune.methods.statistics.gradients import gradients


def gate_tensors(structure: Structure, group: Group) -> list[int]:
    """On each way to a consumer, the output of the last batch norm or the producer."""
    network, producers = structure.network, structure.producers[group]
    waiting, seen, found = structure.taps(group), set(), []
    while waiting:
        tensor = waiting.pop()
        units, maker = structure.units.get(tensor), network.makers.get(tensor)
        if tensor in seen or not (units and maker and group.holds(units.ids).any()):
            continue
        seen.add(tensor)
        if maker in producers or structure.facts[maker].norm:
            found.append(tensor)
        else:
            waiting += maker.inputs
    # Units that never leave their layer, such as heads, are gated where they are read.
    return sorted(found) or structure.taps(group)


def squared_gradients(
    collector: Collector, groups: Sequence[Group]
) -> dict[Group, np.ndarray]:
    """The mean over examples of the squared gradient of the loss at each gate."""
    structure, task, examples = collector.structure, collector.task, collector.examples
    network = structure.network
    gates = {group: gate_tensors(structure, group) for group in groups}
    tensors = sorted({tensor for each in gates.values() for tensor in each})

    def at_gates(batch: Any) -> list[Tensor]:
        inputs, targets = batch
        return gradients(
            structure,
            inputs,
            lambda outputs: keras.ops.sum(task.example_losses(targets, outputs)),
            network.outputs,
            tensors,
            before_activations=True,
        ).scales

    run = backend.compiled(at_gates, structure.model.variables)
    totals, count = {group: np.zeros(group.width) for group in groups}, 0
    for _, chunk in examples.own_chunks(network.chunk_size(gradients=True), "scores"):
        results = run((chunk.inputs, task.targets(chunk)))
        means = dict(zip(tensors, map(as_array, results), strict=True))
        for group, total in totals.items():
            sums = np.zeros((group.width, chunk.size))
            for tensor in gates[group]:
                ids = structure.units[tensor].ids
                positions, own = (
                    network.example_bytes(tensor) / 4 / len(ids),
                    group.holds(ids),
                )
                np.add.at(
                    sums, ids[own] - group.start, positions * means[tensor].T[own]
                )
            total += np.square(sums).sum(axis=1)
        count += chunk.size
    add = examples.workers.total
    return {group: add(total) / add(np.array(count)) for group, total in totals.items()}
