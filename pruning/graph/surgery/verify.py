"""Checks a narrow model against the original, with no use of the slicing code.

The reference runs the original layers, and zeroes the removed activations where
consumers read them. Both models are compared after every operation, and go on from the
same values, so that rounding errors do not grow with depth.
"""

from collections.abc import Sequence

import keras
import numpy as np

from unitprune.backend import sublayers
from unitprune.backend.tensors import Tensor, to_numpy
from unitprune.graph.execution import tolerance
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.linear import along
from unitprune.graph.surgery.rebuilt import Rebuilt

Pair = tuple[Tensor, Tensor]


class ShrinkError(ValueError):
    """The narrow model could not be shown to compute the right thing."""


def check(rebuilt: Rebuilt, probe: Sequence[np.ndarray]) -> None:
    """Raises `ShrinkError` unless a rebuilt model is its original with the edits.

    Args:
        rebuilt: Both models.
        probe: A few examples for each input.
    """
    comparison = _Comparison(rebuilt)
    silent = comparison.run(probe, shake=False)
    # Where dead units have silenced a consumer, a match says nothing about it.
    if silent and comparison.run(probe, shake=True) == comparison.consumers:
        names = ", ".join(repr(node.path) for node in silent)
        raise ShrinkError(
            f"Cannot check the narrow model: the output of {names} is constant "
            "whatever goes in, because the remaining weights there are all zero. "
            "Load or train the model's weights first."
        )


class _Comparison:
    def __init__(self, rebuilt: Rebuilt) -> None:
        wide, keep = rebuilt.original, rebuilt.edits.keep
        self._wide, self._narrow, self._keep = wide, rebuilt.structure, keep
        self._copies = rebuilt.nodes
        cut = wide.cut_groups(keep)
        self.consumers = [n for n in wide.consumers_of(cut) if n in self._copies]
        self._tolerance = tolerance.of(wide.network)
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
            if (copy := self._copies.get(node)) is None:
                return node(xs)
            copy_xs = new.run(values, copy.inputs)
            if node in consumers:
                xs[0], copy_xs[0] = self._consumer_inputs(
                    node, xs[0], copy_xs[0], shake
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
        if any(tensor in self._wide.units for tensor in node.outputs):
            return False
        pairs = zip(results, node(xs), strict=True)
        return any(tolerance.problem(*pair, self._tolerance) for pair in pairs)

    def _kept(self, tensor: int, x: Tensor) -> Tensor:
        units = self._wide.units.get(tensor)
        if units is None or self._keep[units.ids].all():
            return x
        return keras.ops.take(x, np.flatnonzero(self._keep[units.ids]), units.axis)

    def _live(self, tensor: int, x: Tensor) -> Tensor:
        units = self._wide.units[tensor]
        return along(self._keep[units.ids], units.axis, len(x.shape))

    def _zeroed(self, tensor: int, x: Tensor) -> Tensor:
        zeroed = keras.ops.where(self._live(tensor, x), x, keras.ops.zeros((), x.dtype))
        return self._wide.network.remask(tensor, zeroed, x)

    def _consumer_inputs(
        self, node: Node, x: Tensor, copy: Tensor, shake: bool
    ) -> Pair:
        tensor, remask = node.inputs[0], self._wide.network.remask
        if shake:
            x = remask(
                tensor, keras.ops.cast(self._rng.normal(size=x.shape), x.dtype), x
            )
            copy = remask(tensor, self._kept(tensor, x), copy)
        return self._zeroed(tensor, x), copy

    def _compare_products(self, node: Node, x: Tensor, copy_x: Tensor) -> bool:
        """Compares before bias and activation, which could hide a difference."""
        product = self._narrow.linear(self._copies[node]).apply(copy_x)
        if (
            self._wide.facts[node].activation != "linear"
            or self._wide.linear(node).bias
        ):
            self._compare(
                node, node.outputs[0], self._wide.linear(node).apply(x), product
            )
        return bool(np.any(to_numpy(product)))

    def _reference(self, node: Node, xs: list[Tensor]) -> list[Tensor]:
        """What the original layer gives, without the removed units."""
        wide = self._wide
        if wide.facts[node].mixes:
            return [self._mixed(node, xs)]
        blind = wide.read_blindly(node)
        xs = [
            self._zeroed(t, x) if t in blind else x
            for t, x in zip(node.inputs, xs, strict=True)
        ]
        # What a product deep in the layer reads cannot be reached, but its rows can.
        linears = {part: wide.linear(part) for part in wide.inner[node]}
        kernels = {
            part: linear.kernel.numpy() * self._keep[linear.inputs][:, None]
            for part, linear in linears.items()
        }
        return wide.call_with(node, xs, kernels, {})

    def _mixed(self, node: Node, xs: list[Tensor]) -> Tensor:
        """Runs an operation that mixes units on the kept ones only."""
        facts, tensor = self._wide.facts[node], node.outputs[0]
        if facts.reference:
            live = keras.ops.cast(self._live(tensor, xs[0]), "float32")
            result = facts.reference(keras.ops.cast(xs[0], "float32"), live)
            result = keras.ops.cast(result, self._wide.network.specs[tensor].dtype)
            return self._wide.network.remask(tensor, result, xs[0])
        if linear := facts.linear:
            kept = linear.activation(
                self._kept(tensor, linear.add_bias(linear.apply(xs[0])))
            )
        else:
            (kept,) = node(list(map(self._kept, node.inputs, xs)))
        if (units := self._wide.units.get(tensor)) is None:
            return kept
        # Removed units repeat a neighbour. No consumer reads them.
        spread = np.maximum(np.cumsum(self._keep[units.ids]) - 1, 0)
        return self._wide.network.remask(
            tensor, keras.ops.take(kept, spread, units.axis), xs[0]
        )

    def _compare(self, node: Node, tensor: int, full: Tensor, narrow: Tensor) -> Tensor:
        """Returns the reference's value, for the narrow model to go on from."""
        network = self._wide.network
        if full is None or network.specs[tensor].dtype not in tolerance.LIMITS:
            return narrow
        expected, units = to_numpy(full), self._wide.units.get(tensor)
        if units is not None:
            expected = expected.compress(self._keep[units.ids], units.axis)
        exposed = self._wide.facts[node].linear or tensor in network.outputs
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
