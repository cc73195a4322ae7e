"""What a pruned model gained and lost, measured beside the full one."""

import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence

import keras
import numpy as np

from unitprune.graph import costs, rebuild
from unitprune.graph.examples import Chunk
from unitprune.graph.signature import has_graph
from unitprune.graph.structure import Structure

_LATENCY_BATCH = 32
_FEWEST_TIMINGS, _MOST_TIMINGS, _TIMING_SECONDS = 3, 200, 1.0


def file_size(structure: Structure) -> int | None:
    """The bytes of the model's .keras file, with no optimizer. None if it has none."""
    model = structure.model
    if model.compiled or not has_graph(model):
        model = rebuild.rebuild(structure, structure.keep_all())
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "model.keras")
        try:
            model.save(path)
        except (NotImplementedError, TypeError, ValueError):
            return None
        return path.stat().st_size


def sizes(structure: Structure) -> tuple[int, int]:
    """The model's MACs and parameters."""
    keep = structure.keep_all()
    return costs.macs(structure, keep), costs.params(structure, keep)


def latencies(
    structures: Sequence[Structure], sample: Chunk
) -> tuple[list[float], int]:
    """The median seconds of each compiled model for one batch, and that batch's size.

    The models take turns, so that a busy machine slows them alike.
    """
    batch = sample.part(0, min(_LATENCY_BATCH, 4 * structures[0].network.chunk_size()))
    inputs = [keras.ops.convert_to_tensor(x) for x in batch.inputs]

    def timer(structure: Structure) -> Callable[[], float]:
        run = structure.network.compiled_predict()

        def seconds() -> float:
            start = time.perf_counter()
            for output in run(inputs):
                keras.ops.convert_to_numpy(output)  # Waits for the device.
            return time.perf_counter() - start

        seconds()  # The first call compiles.
        return seconds

    timers = list(map(timer, structures))
    rounds: list[list[float]] = []
    while len(rounds) < _FEWEST_TIMINGS or (
        len(rounds) < _MOST_TIMINGS and np.sum(rounds) < _TIMING_SECONDS
    ):
        rounds.append([seconds() for seconds in timers])
    return list(map(statistics.median, zip(*rounds, strict=True))), batch.size
