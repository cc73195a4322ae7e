"""What a pruned model gained and lost, measured beside the full one."""

import pathlib
import tempfile
from collections.abc import Sequence

import numpy as np

from unitprune.graph.groups import costs
from unitprune.graph.groups.structure import Structure
from unitprune.graph.surgery import rebuild
from unitprune.inputs.examples import Chunk
from unitprune.inputs.signature import has_graph
from unitprune.methods.evaluation import timing

_LATENCY_BATCH = 32
_FEWEST_TIMINGS = 3
_TIMING_SECONDS = 1.0
_PRECISION = 0.015  # Timing stops early at this relative standard error.


def file_size(structure: Structure) -> int | None:
    """The bytes of the model's .keras file, with no optimizer. None if it has none."""
    model = structure.model
    if model.compiled or not has_graph(model):
        model = rebuild.rebuild(structure).model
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


def usual_batch(structure: Structure, sample: Chunk) -> int:
    """The batch size to time at, where the user has named none."""
    network = structure.network
    usual = min(_LATENCY_BATCH, 4 * network.chunk_size(), sample.size)
    return network.fixed_batch or usual


def latencies(
    structures: Sequence[Structure], sample: Chunk, runtime: timing.Runtime
) -> list[float]:
    """The median seconds of each model for one batch."""
    runners = [runtime.runner(structure, sample) for structure in structures]
    times = timing.take_turns(
        runners,
        _FEWEST_TIMINGS,
        _TIMING_SECONDS,
        lambda x: x.error < _PRECISION * x.median,
    )
    return np.median(times, axis=0).tolist()
