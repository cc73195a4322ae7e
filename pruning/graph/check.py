"""Checks a narrow model against the original, with no use of the slicing code.

The reference runs the original layers, and zeroes the removed activations where
consumers read them. Both models are compared after every operation.
"""

from collections.abc import Sequence

import keras
import numpy as np

from unitprune.graph.backend import Tensor
from unitprune.graph.flow import along
from unitprune.graph.network import Node
from unitprune.graph.structure import Keep, Structure

# The largest difference allowed, as a share of a tensor's largest value.
_TOLERANCES = {"float64": 1e-9, "float32": 2e-4, "float16": 3e-2, "bfloat16": 1e-1}
_PROBE_SIZE = 2

Pair = tuple[Tensor, Tensor]


class ShrinkError(ValueError):
    """The narrow model could not be shown to compute the right thing."""


def check(
    wide: Structure, narrow: Structure, keep: Keep, probe: Sequence[np.ndarray] | None
) -> None:
    """Raises `ShrinkError` unless `narrow` is `wide` with only the `keep` units.

    Args:
        wide: The original model.
        narrow: Its narrow copy.
        keep: The units of `wide` that stay.
        probe: A few examples for each input. None draws random ones.
    """
    comparison = _Comparison(wide, narrow, keep)
    inputs = random_probe(wide) if probe is None else probe
    silent = comparison.run(inputs, shake=False)
    # Where dead units have silenced a consumer, a match says nothing about it.
    if silent and comparison.run(inputs, shake=True) == comparison.consumers:
        names = ", ".join(repr(node.path) for node in silent)
        raise ShrinkError(
            f"Cannot check the narrow model: the output of {names} is constant "
            "whatever goes in, because the remaining weights there are all zero. "
            "Load or train the model's weights first."
        )


def random_probe(structure: Structure) -> list[np.ndarray]:
    """Values from 0 to 1, which are in range as tokens, pixels or features."""
    network, rng = structure.network, np.random.default_rng(0)
    size = network.batch_size if network.batch_size > 1 else _PROBE_SIZE
    probe = []
    for tensor in network.inputs:
        spec = network.specs[tensor]
        values = rng.random((size, *spec.shape[1:]))
        probe.append(values if spec.dtype in _TOLERANCES else values.round())
        probe[-1] = probe[-1].astype(spec.dtype)
    return probe


class _Comparison:
    def __init__(self, wide: Structure, narrow: Structure, keep: Keep) -> None:
        self._wide, self._narrow, self._keep = wide, narrow, keep
        self._twins = wide.network.twins(narrow.network)
        cut = wide.cut_groups(keep)
        self.consumers = [n for n in wide.consumers_of(cut) if n in self._twins]
        dtypes = {spec.dtype for spec in wide.network.specs if spec is not None}
        self._tolerance = max(_TOLERANCES.get(dtype, 0) for dtype in dtypes)
        self._rng = np.random.default_rng(0)

    def run(self, inputs: Sequence[np.ndarray], shake: bool) -> list[Node]:
        """Compares the models. Returns the consumers whose product was zero.

        Args:
            inputs: The probe.
            shake: Whether consumers read noise in place of their real input.
        """
        old, new = self._wide.network, self._narrow.network
        values = new.feed(inputs)
        consumers, silent = set(self.consumers), []

        def call(node: Node, xs: list[Tensor]) -> list[Tensor]:
            twin = self._twins[node]
            twin_xs = [values[tensor] for tensor in twin.inputs]
            if node in consumers:
                xs[0], twin_xs[0] = self._consumer_inputs(
                    node, xs[0], twin_xs[0], shake
                )
                if not self._compare_products(node, xs[0], twin_xs[0]):
                    silent.append(node)
            results = (
                self._mixed(node, xs) if self._wide.facts[node].mixes else node(xs)
            )
            twin_results = twin(twin_xs)
            for tensor, *pair in zip(node.outputs, results, twin_results, strict=True):
                self._compare(node, tensor, *pair)
            values.update(zip(twin.outputs, twin_results, strict=True))
            return results

        old.run(old.feed(inputs), old.outputs, call)
        return silent

    def _kept(self, tensor: int, x: Tensor) -> Tensor:
        units = self._wide.units.get(tensor)
        if units is None or self._keep[units.ids].all():
            return x
        return keras.ops.take(x, np.flatnonzero(self._keep[units.ids]), units.axis)

    def _consumer_inputs(
        self, node: Node, x: Tensor, twin: Tensor, shake: bool
    ) -> Pair:
        if shake:
            x = keras.ops.cast(self._rng.normal(size=x.shape), x.dtype)
            twin = self._kept(node.inputs[0], x)
        units = self._wide.units[node.inputs[0]]
        live = along(self._keep[units.ids], units.axis, len(x.shape))
        return keras.ops.where(live, x, keras.ops.zeros_like(x)), twin

    def _compare_products(self, node: Node, x: Tensor, twin_x: Tensor) -> bool:
        """Compares before bias and activation, which could hide a difference."""
        product = self._narrow.linear(self._twins[node]).apply(twin_x)
        self._compare(node, node.outputs[0], self._wide.linear(node).apply(x), product)
        return bool(np.any(keras.ops.convert_to_numpy(product)))

    def _mixed(self, node: Node, xs: list[Tensor]) -> list[Tensor]:
        """Runs an activation that mixes units on the kept ones only."""
        linear, tensor = self._wide.facts[node].linear, node.outputs[0]
        if linear:
            kept = linear.activation(
                self._kept(tensor, linear.add_bias(linear.apply(xs[0])))
            )
        else:
            (kept,) = node([self._kept(tensor, xs[0])])
        units = self._wide.units[tensor]
        # Removed units repeat a neighbour. No consumer reads them.
        spread = np.maximum(np.cumsum(self._keep[units.ids]) - 1, 0)
        return [keras.ops.take(kept, spread, units.axis)]

    def _compare(self, node: Node, tensor: int, full: Tensor, narrow: Tensor) -> None:
        if full is None or self._wide.network.specs[tensor].dtype not in _TOLERANCES:
            return
        expected, actual = (
            keras.ops.convert_to_numpy(x).astype(np.float64)
            for x in (self._kept(tensor, full), narrow)
        )
        if expected.shape != actual.shape:
            problem = f"its shape is {actual.shape} instead of {expected.shape}"
        else:
            # Attention masks hold infinities, but no product or output may.
            finite = np.isfinite(expected)
            exposed = (
                self._wide.facts[node].linear or tensor in self._wide.network.outputs
            )
            if exposed and not finite.all():
                raise ShrinkError(
                    f"Cannot check the narrow model: the original gives NaN or "
                    f"infinite values at layer {node.path!r}. Check its weights, and "
                    "pass `data=` if it needs real examples."
                )
            scale = np.abs(expected[finite]).max(initial=0)
            error = np.abs(expected[finite] - actual[finite]).max(initial=0)
            if error <= self._tolerance * scale + np.finfo(np.float32).tiny:
                return
            problem = f"it is off by {error:.3g} on values up to {scale:.3g}"
        raise ShrinkError(
            f"The narrow model differs from the original at layer {node.path!r} "
            f"({type(node.op).__name__}): {problem}. The original is unchanged. The "
            "layer's rule is wrong, or it is random, or its config loses some state."
        )
