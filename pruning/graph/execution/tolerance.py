"""How far two computations of one tensor may differ, and inputs to try them on."""

import numpy as np

from unitprune.backend.tensors import Tensor, to_numpy
from unitprune.graph.execution import vocabularies
from unitprune.graph.execution.network import Network
from unitprune.inputs.examples import Examples

# The largest difference allowed, as a share of a tensor's largest value.
# Keras computes parts of a float64 model, such as layer norm, in float32.
LIMITS = {"float64": 2e-4, "float32": 2e-4, "float16": 3e-2, "bfloat16": 1e-1}


def of(network: Network) -> float:
    """The limit for a network's least precise tensor."""
    return max(LIMITS.get(spec.dtype, 0) for spec in network.specs if spec is not None)


def problem(full: Tensor, other: Tensor, limit: float) -> str | None:
    """How `other` differs from `full` where that is finite, if it does."""
    if full is None or other is None:
        return None if full is other else "one of them is missing"
    expected, actual = to_numpy(full), to_numpy(other)
    if expected.shape != actual.shape:
        return f"its shape is {actual.shape} instead of {expected.shape}"
    if expected.dtype.kind in "OSU":
        return None
    precision = np.float64 if expected.dtype == np.float64 else np.float32
    expected, actual = (x.astype(precision, copy=False) for x in (expected, actual))
    # Attention masks hold infinities.
    if not (finite := np.isfinite(expected)).all():
        expected, actual = expected[finite], actual[finite]
    scale, error = (
        np.abs(x).max(initial=0) for x in (expected, np.subtract(expected, actual))
    )
    if error <= limit * scale + np.finfo(np.float32).tiny:
        return None
    return f"it is off by {error:.3g} on values up to {scale:.3g}"


def random_probe(network: Network) -> list[np.ndarray]:
    """Values from 0 to 1, which are in range as tokens, pixels or features."""
    rng, probe = np.random.default_rng(0), []
    for tensor in network.inputs:
        spec = network.specs[tensor]
        values = rng.random((network.probe_size, *spec.shape[1:]))
        if spec.dtype not in LIMITS:
            values = values.round()
            values.reshape(len(values), -1)[:, 0] = 1  # No sequence is all padding.
        if spec.dtype == "string":
            probe.append(np.resize(network.texts, values.shape))
        else:
            probe.append(values.astype(spec.dtype))
    return probe


def probe(network: Network, examples: Examples | None) -> list[np.ndarray]:
    """One small batch for each input, from the examples if there are any."""
    if examples is None:
        return random_probe(network)
    first = examples.first(max(network.probe_size, vocabularies.TEXT_EXAMPLES))
    # The longest texts, which fill a convolution's window if any do.
    lengths = np.zeros(first.size)
    for x in filter(vocabularies.is_text, first.inputs):
        lengths += [sum(map(len, np.ravel(row))) for row in x]
    rows = np.argsort(-lengths, kind="stable")
    size = network.fixed_batch or min(network.probe_size, first.size)
    return first.take(np.resize(rows, size)).inputs
