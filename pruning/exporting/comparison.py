"""Compares what an exported file computes with what Keras does."""

from collections.abc import Iterable, Sequence

import numpy as np
import scipy.optimize

from unitprune.backend.tensors import as_array
from unitprune.exporting.formats import Runner
from unitprune.graph.groups.structure import Structure
from unitprune.inputs.examples import Chunk
from unitprune.methods.evaluation import evaluator
from unitprune.methods.evaluation.agreement import Agreement
from unitprune.methods.task.description import run_in_chunks

# The root-mean-square difference allowed, as a share of that of the outputs.
_FLOAT_TOLERANCE, _HALF_TOLERANCE = 1e-3, 3e-2
_NO_MATCH = 1e30


def in_order(
    loaded: Runner, names: Sequence[str], structure: Structure, probe: Chunk
) -> tuple[evaluator.Runner, float]:
    """Runs a file with Keras's order of outputs, for formats order them as they like.

    Returns:
        That function, and its worst output's relative difference on the probe.
    """
    network = structure.network

    def run(inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return _run_file(loaded, names, inputs, network.fixed_batch)

    expected, actual = run_in_chunks(network, probe, network.outputs), run(probe.inputs)
    differences = np.array(
        [
            [_difference(in_keras, in_file) for in_file in actual]
            for in_keras in expected
        ]
    )
    # Pairs the outputs by their values (the Hungarian algorithm).
    rows, positions = scipy.optimize.linear_sum_assignment(differences)
    difference = float(differences[rows, positions].max())
    if difference == _NO_MATCH or len(positions) < len(expected):
        raise ValueError(
            "The exported model's outputs are not finite, or have other shapes than "
            "Keras's, so nothing was written. Try another format, or float."
        )

    def run_in_order(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = run(inputs)
        return [values[position] for position in positions]

    return run_in_order, difference


def _run_file(
    loaded: Runner,
    names: Sequence[str],
    inputs: Sequence[np.ndarray],
    batch_size: int | None,
) -> list[np.ndarray]:
    """A file's outputs. If its batch size is fixed, repeats fill the last batch."""
    count, by_batch = len(inputs[0]), []
    size = batch_size or count
    for start in range(0, count, size):
        rows = np.arange(start, start + size) % count
        try:
            outputs = loaded(
                {name: x[rows] for name, x in zip(names, inputs, strict=True)}
            )
        except RuntimeError as error:
            raise ValueError(
                "The exported model does not run, so nothing was written. Try another "
                f"format. ({error})"
            ) from error
        by_batch.append(outputs)
    if size == count:
        return list(by_batch[0])
    return [np.concatenate(each)[:count] for each in zip(*by_batch, strict=True)]


def _difference(in_keras: np.ndarray, in_file: np.ndarray) -> float:
    """How far apart two outputs are, as a share of the size of Keras's."""
    if in_keras.shape != in_file.shape:
        return _NO_MATCH
    if in_keras.dtype.kind in "OSU":
        return float(np.mean(in_keras != in_file))
    in_keras, in_file = as_array(in_keras), as_array(in_file)
    found = np.linalg.norm(in_keras - in_file) / (np.linalg.norm(in_keras) + 1e-30)
    return float(np.fmin(found, _NO_MATCH))


def require_equal(structure: Structure, difference: float) -> None:
    """Refuses a difference from `in_order` that is more than rounding."""
    half = any("16" in x.dtype for x in structure.network.specs if x is not None)
    limit = _HALF_TOLERANCE if half else _FLOAT_TOLERANCE
    if not difference <= limit:
        raise ValueError(
            f"The exported model's outputs differ from Keras's by {difference:.2g} "
            f"of their size, and {limit:g} is the limit, so nothing was written. "
            "Try another format."
        )


def require_undamaged(agreements: Iterable[Agreement]) -> None:
    """Refuses an int8 file that has lost too much."""
    for agreement in agreements:
        if agreement.is_damaged:
            raise ValueError(
                f"In int8 the model loses too much, so nothing was written: "
                f"{agreement}. All inputs share 8 bits, so scale features of very "
                "different sizes before the model and not inside it. Or export as "
                "float."
            )
