"""Checks a narrow model against the original, with no use of the slicing code.

The reference runs the original layers, and zeroes the removed activations where
consumers read them. A split layer gets the product of its factors as its kernel, and
a dropped block hands on its shortcut. Both models are compared after every operation,
and go on from the same values, so that rounding errors do not grow with depth.
"""

from collections.abc import Sequence

import keras
import numpy as np

from unitprune import backend
from unitprune.backend import sublayers
from unitprune.backend.tensors import Tensor, to_numpy
from unitprune.graph.execution import tolerance
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups import blocks
from unitprune.graph.surgery import mixing
from unitprune.graph.surgery.rebuilt import Rebuilt
from unitprune.graph.surgery.splits import Split

Pair = tuple[Tensor, Tensor]


class ShrinkError(ValueError):
    """The narrow model could not be shown to compute the right thing."""


@backend.full_precision()
def check(rebuilt: Rebuilt, probe: Sequence[np.ndarray]) -> None:
    """Raises `ShrinkError` unless a rebuilt model is its original with the edits.

    Args:
        rebuilt: Both models.
        probe: A few examples for each input.
    """
    comparison = _Comparison(rebuilt)
    silent = comparison.run(probe, with_noise=False)
    # Where dead units have silenced a consumer, a match says nothing about it.
    if silent and comparison.run(probe, with_noise=True) == comparison.consumers:
        names = ", ".join(repr(node.path) for node in silent)
        raise ShrinkError(
            f"Cannot check the narrow model: the output of {names} is constant "
            "whatever goes in, because the remaining weights there are all zero. "
            "Load or train the model's weights first."
        )


class _Comparison:
    def __init__(self, rebuilt: Rebuilt) -> None:
        original, keep = rebuilt.original, rebuilt.edits.keep
        self._original, self._edited, self._keep = original, rebuilt.structure, keep
        self._copies = rebuilt.nodes
        cut = original.cut_groups(keep)
        self._bypassed = blocks.bypasses(rebuilt.edits.dropped)
        self._kernels = {
            node: keras.ops.convert_to_tensor(Split(original, node).kernel(factors))
            for node, factors in rebuilt.factors.items()
        }
        # The factors have no rows for removed units, so a split reads none of those.
        self.consumers = [
            node
            for node in original.consumers_of(cut)
            if node in self._copies and node not in self._kernels and not node.host
        ]
        self._tolerance = tolerance.of(original.network)
        self._rng = np.random.default_rng(0)

    def run(self, inputs: Sequence[np.ndarray], with_noise: bool) -> list[Node]:
        """Compares the models. Returns the consumers whose product was zero.

        Args:
            inputs: The probe.
            with_noise: Whether consumers read noise in place of their real input.
        """
        old, new = self._original.network, self._edited.network
        values = new.feed(inputs)
        consumers, silent = set(self.consumers), []

        def call(node: Node, xs: list[Tensor]) -> list[Tensor]:
            if node in self._bypassed:
                return [xs[node.inputs.index(self._bypassed[node])]]
            if (copy := self._copies.get(node)) is None:
                return node(xs)
            copy_xs = new.run(values, copy.inputs)
            if node in consumers:
                xs[0], copy_xs[0] = self._consumer_inputs(
                    node, xs[0], copy_xs[0], with_noise
                )
                if not self._compare_products(node, xs[0], copy_xs[0]):
                    silent.append(node)
            results, copy_results = self._reference(node, xs), copy(copy_xs)
            if self._is_random(node, xs, results):
                copy_results = results
            for tensor, own, *pair in zip(
                node.outputs, copy.outputs, results, copy_results, strict=True
            ):
                values[own] = self._compare(node, tensor, *pair)
            return results

        old.run(old.feed(inputs), old.outputs, call)
        return silent

    def _is_random(self, node: Node, xs: list[Tensor], results: list[Tensor]) -> bool:
        """Whether a layer of the user's has noise that cannot be fixed, as NumPy's."""
        if not isinstance(node.op, keras.Layer) or not sublayers.runs_own_code(node.op):
            return False
        if any(tensor in self._original.units for tensor in node.outputs):
            return False
        pairs = zip(results, node(xs), strict=True)
        return any(tolerance.problem(*pair, self._tolerance) for pair in pairs)

    def _zeroed(self, tensor: int, x: Tensor) -> Tensor:
        zeroed = keras.ops.where(
            mixing.kept_mask(self._original, self._keep, tensor, x),
            x,
            keras.ops.zeros((), x.dtype),
        )
        return self._original.network.remask(tensor, zeroed, x)

    def _consumer_inputs(
        self, node: Node, x: Tensor, copy: Tensor, with_noise: bool
    ) -> Pair:
        tensor, remask = node.inputs[0], self._original.network.remask
        if with_noise:
            x = remask(
                tensor, keras.ops.cast(self._rng.normal(size=x.shape), x.dtype), x
            )
            copy = remask(
                tensor, mixing.kept_part(self._original, self._keep, tensor, x), copy
            )
        return self._zeroed(tensor, x), copy

    def _compare_products(self, node: Node, x: Tensor, copy_x: Tensor) -> bool:
        """Compares before bias and activation, which could hide a difference."""
        product = self._edited.linear(self._copies[node]).apply(copy_x)
        if (
            self._original.facts[node].activation != "linear"
            or self._original.linear(node).bias
        ):
            self._compare(
                node, node.outputs[0], self._original.linear(node).apply(x), product
            )
        return bool(np.any(to_numpy(product)))

    def _reference(self, node: Node, xs: list[Tensor]) -> list[Tensor]:
        """What the original layer gives, without the removed units."""
        original = self._original
        if original.facts[node].mixes:
            kernel = self._kernels.get(node)
            return [mixing.call_on_kept(original, self._keep, node, xs, kernel)]
        blind = original.read_blindly(node)
        xs = [
            self._zeroed(t, x) if t in blind else x
            for t, x in zip(node.inputs, xs, strict=True)
        ]
        # What a product deep in the layer reads cannot be reached, but its rows can.
        linears = {part: original.linear(part) for part in original.inner[node]}
        kernels = {
            part: linear.kernel.numpy() * self._keep[linear.inputs][:, None]
            for part, linear in linears.items()
        }
        return original.call_with(node, xs, {**kernels, **self._kernels}, {})

    def _compare(self, node: Node, tensor: int, full: Tensor, narrow: Tensor) -> Tensor:
        """Returns the reference's value, for the narrow model to go on from."""
        network = self._original.network
        if full is None or network.specs[tensor].dtype not in tolerance.LIMITS:
            return narrow
        expected, units = to_numpy(full), self._original.units.get(tensor)
        if units is not None:
            expected = expected.compress(self._keep[units.ids], units.axis)
        exposed = self._original.facts[node].linear or tensor in network.outputs
        if exposed and not np.isfinite(expected).all():
            raise ShrinkError(
                f"Cannot check the narrow model: the original gives NaN or "
                f"infinite values at layer {node.path!r}. Check its weights, and "
                "pass `data=` if it needs real examples."
            )
        if problem := tolerance.problem(expected, to_numpy(narrow), self._tolerance):
            raise ShrinkError(
                f"The narrow model differs from the original at layer {node.path!r} "
                f"({type(node.layer).__name__}): {problem}. The original is unchanged. "
                "The layer's rule is wrong, or it is random, or its config loses some "
                "state."
            )
        return network.remask(tensor, keras.ops.convert_to_tensor(expected), narrow)
