"""Compares what an exported file computes with what Keras does."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from unitprune.backend.tensors import as_array
from unitprune.conversion import graphs
from unitprune.exporting.formats import Written
from unitprune.graph.groups.structure import Structure
from unitprune.inputs.examples import Chunk
from unitprune.methods.evaluation import evaluator
from unitprune.methods.evaluation.agreement import Agreement
from unitprune.methods.task.description import run_in_chunks
from unitprune.utils import checks

# The root-mean-square difference allowed, as a share of that of the outputs.
_FLOAT_TOLERANCE, _HALF_TOLERANCE = 1e-3, 3e-2
_NO_MATCH = 1e30


def runner(written: Written, structure: Structure) -> evaluator.Runner:
    """Runs a file on any number of examples."""
    names = graphs.input_names(structure)
    return lambda inputs: _run_file(written, names, inputs)


def difference(run: evaluator.Runner, structure: Structure, probe: Chunk) -> float:
    """The worst output's relative difference from Keras's, at two batch sizes."""
    network, found = structure.network, []
    expected = run_in_chunks(network, probe, network.outputs)
    # A stateful file would go on from the first batch.
    counts = [probe.size] if network.fixed_batch else [probe.size, 1]
    for count in counts:
        actual = run(probe.part(0, count).inputs)
        found += [_NO_MATCH] * (len(actual) != len(expected))
        found += [
            _difference(x, y, count) for x, y in zip(expected, actual, strict=False)
        ]
    if _NO_MATCH in found:
        raise ValueError(
            "The exported model's outputs are not finite, or have other shapes than "
            "Keras's, so nothing was written. Try another format, or float."
        )
    return max(found)


def _run_file(
    written: Written, names: Sequence[str], inputs: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """A file's outputs. If its batch size is fixed, repeats fill the last batch."""
    count, by_batch = len(inputs[0]), []
    size = written.batch_size or count
    for start in range(0, count, size):
        rows = np.arange(start, start + size) % count
        try:
            outputs = written.run(
                {name: x[rows] for name, x in zip(names, inputs, strict=True)}
            )
        except Exception as error:  # Each runtime has errors of its own.
            raise ValueError(
                "The exported model does not run, so nothing was written. Try another "
                f"format. ({checks.cause(error)})"
            ) from error
        by_batch.append(outputs)
    if size == count:
        return list(by_batch[0])
    return [np.concatenate(each)[:count] for each in zip(*by_batch, strict=True)]


def _difference(in_keras: np.ndarray, in_file: np.ndarray, count: int) -> float:
    """How far apart the first `count` outputs are, as a share of all outputs' size."""
    if in_keras.shape[1:] != in_file.shape[1:] or in_keras.ndim != in_file.ndim:
        return _NO_MATCH
    in_keras, in_file = np.atleast_1d(in_keras, in_file)
    rows = in_keras[: len(in_file)]
    if len(rows) < len(in_file) or len(in_file) < min(count, len(in_keras)):
        return _NO_MATCH
    if in_keras.dtype.kind in "OSU":
        return float(np.mean(rows != in_file))
    size = np.linalg.norm(as_array(in_keras)) + 1e-30
    found = np.linalg.norm(as_array(rows) - as_array(in_file)) / size
    return float(np.fmin(found, _NO_MATCH))


def require_equal(structure: Structure, difference: float) -> None:
    """Refuses a difference that is more than rounding."""
    half = any("16" in x.dtype for x in structure.network.specs if x is not None)
    limit = _HALF_TOLERANCE if half else _FLOAT_TOLERANCE
    if not difference <= limit:
        raise ValueError(
            f"The exported model's outputs differ from Keras's by {difference:.2g} "
            f"of their size, and {limit:g} is the limit, so nothing was written. "
            "Try another format."
        )


def require_undamaged(
    agreements: Iterable[Agreement], bits: int, at_fault: Callable[[], Sequence[str]]
) -> None:
    """Refuses an int8 file that has lost too much, and names the layers at fault."""
    for agreement in agreements:
        if agreement.is_damaged:
            advice = "Export it as float."
            if bits == 8:
                advice = (
                    "Rounding does most harm at the outputs of "
                    f"{checks.listing(map(repr, at_fault()))}. Pass "
                    "`activation_bits=16` (--activation_bits=16), or export as float."
                )
            raise ValueError(
                f"In int8 the model loses too much, so nothing was written: "
                f"{agreement}. {advice}"
            )
