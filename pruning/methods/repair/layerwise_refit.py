"""Refits a narrow model to the full one, layer by layer from input to output.

Each layer reads what the narrow model gives so far, and aims at what the full model
gives, so that it also corrects the errors before it (He et al. 2017). Where its
branch joins a shortcut, it aims at their sum. Where the next block is dropped, it aims
at that block's output.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from unitprune.backend.tensors import Tensor, as_array
from unitprune.graph.execution.cursor import Cursor
from unitprune.graph.execution.network import Network
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.flow import Norm
from unitprune.graph.groups.linear import Linear
from unitprune.graph.surgery.rebuilt import Rebuilt
from unitprune.inputs.examples import Examples
from unitprune.methods.repair import (
    batch_norms,
    constraints,
    patterns,
    refit_order,
    ridge,
)
from unitprune.methods.statistics.design_matrix import (
    MOST_COLUMNS,
    DesignMatrix,
    pick_places,
)
from unitprune.utils import blas, progress

_ROWS_PER_COLUMN = 16
# Narrow layers get more rows than that, as long as those are cheap.
_USUAL_ROWS, _USUAL_VALUES = 20_000, 10_000_000
_ROW_BYTES = 768 * 2**20
# Early layers have large activations, and need few examples. The rest join later.
_CACHE_BYTES = 1280 * 2**20
# One example in so many judges the ridge.
_EXAMPLES_PER_VALIDATING = 8
_NORM_ROWS = 8192


def refit_model(rebuilt: Rebuilt, examples: Examples, seed: int) -> None:
    """Changes the weights of a rebuilt model, so that it follows its original."""
    refit = _Refit(rebuilt, examples, seed)
    with progress.if_slow("refitting", len(refit.steps), "layer") as bar:
        refit.constrain()
        for node in refit.steps:
            if node in refit.pending:
                refit.fit(node)
                refit.constrain()
            bar.advance()


def _rows_wanted(columns: int, width: int) -> int:
    """How many rows to fit a layer on. Past `MOST_COLUMNS`, they are the short side."""
    if columns > MOST_COLUMNS:
        wanted = MOST_COLUMNS
    else:
        wanted = max(
            _ROWS_PER_COLUMN * columns, min(_USUAL_ROWS, _USUAL_VALUES // width)
        )
    return min(wanted, _ROW_BYTES // (4 * (columns + 6 * width)))


def _peak_bytes(network: Network) -> dict[Node, int]:
    """For each node, the most that one example holds at once from there on."""
    held: set[int] = set()
    peaks, peak = {}, 1
    for node in reversed(network.nodes):
        held = held.difference(node.outputs).union(node.inputs)
        peaks[node] = peak = max(peak, sum(map(network.example_bytes, held)))
    return peaks


class _Cursors(NamedTuple):
    """One chunk of examples on its way through both models."""

    size: int
    full: Cursor
    narrow: Cursor


class _Rows(NamedTuple):
    """What a layer is fitted on, with a row for each sampled position.

    Attributes:
        inputs: What it reads in the narrow model, [rows, columns].
        target: The full model's values at the end of its pattern, [rows, outputs].
        added: What the narrow model adds on the way there, such as a shortcut.
        validation_rows: How many of the last rows judge the ridge.
    """

    inputs: np.ndarray
    target: np.ndarray
    added: np.ndarray
    validation_rows: int


class _Refit:
    def __init__(self, rebuilt: Rebuilt, examples: Examples, seed: int) -> None:
        full, narrow, keep = rebuilt.original, rebuilt.structure, rebuilt.edits.keep
        self._full, self._narrow, self._keep = full, narrow, keep
        copies = rebuilt.nodes
        self._originals = {copy: node for node, copy in copies.items()}
        self.steps = [
            copies[node]
            for node in refit_order.affected_layers(full, rebuilt.edits)
            if node in copies
        ]
        self.pending = set(self.steps)
        self._stand_ins = refit_order.stand_ins(full, rebuilt.edits.dropped)
        self._constraints = constraints.Constraints(rebuilt)
        self._peaks = _peak_bytes(full.network)
        self._rng = np.random.default_rng(seed)
        self._chunks = [
            _Cursors(
                chunk.size,
                Cursor(full.network, chunk.inputs),
                Cursor(narrow.network, chunk.inputs),
            )
            for chunk in examples.chunks(full.network.chunk_size())
        ]

    def fit(self, node: Node) -> None:
        """Fits a layer of the narrow model, and with it the rest of its pattern."""
        self.pending.remove(node)
        if not self._narrow.facts[node].linear:
            return self._fit_norm(node)
        pattern = patterns.find_pattern(self._narrow, node, self.pending)
        self.pending.discard(pattern.norm)
        design_matrix = DesignMatrix(self._narrow, node)
        with blas.threads_for(len(design_matrix.ids)):
            self._fit_linear(pattern, design_matrix)

    def constrain(self) -> None:
        """Enforces constraints now, so that the layers still to be fitted make up."""
        products = (self._narrow.facts[node].linear for node in self.pending)
        self._constraints.enforce(but=(x.kernel.variable for x in products if x))

    def _affordable(self, node: Node) -> list[_Cursors]:
        """The first chunks, as many as can be cached from here on."""
        each = (
            2 * self._peaks[self._originals[node.host or node]] * self._chunks[0].size
        )
        return self._chunks[: max(1, _CACHE_BYTES // each)]

    def _kept(self, copy: Node) -> np.ndarray | slice:
        """Which of the full model's outputs there the narrow one has."""
        node = self._originals[copy]
        if linear := self._full.facts[node].linear:
            return self._keep[linear.outputs]
        units = self._full.units.get(node.outputs[0])
        return slice(None) if units is None else self._keep[units.ids]

    def _target(self, pattern: patterns.Pattern, cursor: Cursor) -> Tensor:
        node = self._originals[pattern.end]
        while node in self._stand_ins:
            node = self._stand_ins[node]
        facts = self._full.facts[node]
        if facts.linear and node.host:  # Its bias may hold another product's repair.
            return facts.linear.apply(cursor.get(node.inputs)[0])
        if facts.linear and facts.activation != "linear" and not pattern.rectified:
            (x,) = cursor.get(node.inputs[:1])
            return facts.linear.add_bias(facts.linear.apply(x))
        return cursor.get(node.outputs)[0]

    def _rows(self, pattern: patterns.Pattern, design_matrix: DesignMatrix) -> _Rows:
        chunks = self._affordable(pattern.node)
        columns, width = len(design_matrix.ids), design_matrix.linear.kernel.shape[-1]
        size = sum(chunk.size for chunk in chunks)
        wanted = _rows_wanted(columns, width)
        each = min(max(1, wanted // size), design_matrix.positions)
        size = min(size, wanted)
        x, target, added = (
            np.zeros((size * each, n), np.float32) for n in (columns, width, width)
        )
        start, kept = 0, self._kept(pattern.node)
        for _, full, narrow in chunks:
            if start == len(x):
                break
            rows, picks = design_matrix.pick(narrow, each, self._rng)
            others = narrow.get(pattern.others)
            picks = tuple(index[: len(x) - start] for index in picks)
            part = slice(start, start + len(picks[0]))
            x[part] = rows[: len(picks[0])]
            target[part] = design_matrix.at(self._target(pattern, full), picks)[:, kept]
            for other in others:
                added[part] += design_matrix.at(other, picks)
            start = part.stop
        validation_rows = size // _EXAMPLES_PER_VALIDATING * each * start // len(x)
        return _Rows(x[:start], target[:start], added[:start], validation_rows)

    def _fit_linear(
        self, pattern: patterns.Pattern, design_matrix: DesignMatrix
    ) -> None:
        linear, old = design_matrix.linear, design_matrix.matrix().astype(np.float32)
        norm = self._narrow.facts[pattern.norm].norm if pattern.norm else None
        scale, offset = batch_norms.affine(norm) if norm else (np.ones(old.shape[1]), 0)
        own_bias = 0 if linear.bias is None else linear.bias.numpy()
        weights = (old * scale).astype(np.float32)
        bias = (own_bias * scale + offset).astype(np.float32)
        intercept = norm is not None or linear.bias is not None
        x, target, added, validation_rows = self._rows(pattern, design_matrix)
        sample = x[:: math.ceil(len(x) / _NORM_ROWS)].copy()
        ceiling = None
        if pattern.node.host:
            target += own_bias
        if pattern.rectified:
            ceiling = np.where(target > 0, np.float32(np.inf), np.float32(0))
            np.maximum(target, 0, out=target)
        if pattern.others:
            target -= added
        problem = ridge.Problem(target, ceiling, validation_rows, intercept)
        weights, bias = ridge.solve(x, weights, bias, problem)
        self._assign(linear, norm, weights, bias if intercept else None, sample)

    def _assign(
        self,
        linear: Linear,
        norm: Norm | None,
        weights: np.ndarray,
        bias: np.ndarray | None,
        sample: np.ndarray,
    ) -> None:
        """Makes a layer and its batch norm approach `sample @ weights + bias`."""
        on_kernel = self._constraints.projection(linear.kernel)
        on_bias = None if norm else self._constraints.projection(linear.bias)
        scale = batch_norms.affine(norm)[0] if norm else np.ones(weights.shape[1])
        if norm is not None and norm.gamma is not None:
            # The kernel keeps its length, and with it its effective learning rate.
            old = linear.kernel.numpy().reshape(weights.shape).astype(np.float32)
            old = on_kernel(old) if on_kernel else old
            new_length = np.linalg.norm(weights, axis=0)
            old_length = np.linalg.norm(old, axis=0)
            both_nonzero = (new_length != 0) & (old_length != 0)
            scale = np.where(both_nonzero, new_length / (old_length + 1e-30), 1)
        kernel = weights / scale
        if on_kernel or on_bias:
            kernel, bias = constraints.nearest_layer(
                sample,
                kernel,
                None if bias is None else bias / scale,
                on_kernel,
                on_bias,
            )
            bias = bias * scale
        linear.kernel.assign(
            kernel.reshape(linear.kernel.shape).astype(linear.kernel.dtype)
        )
        if norm is not None and bias is not None:
            own_bias = 0 if linear.bias is None else linear.bias.numpy()
            rows = sample @ kernel.astype(np.float32) + own_bias
            batch_norms.set_affine(norm, scale, bias - scale * own_bias, rows)
        elif linear.bias is not None and bias is not None:
            linear.bias.assign(bias.astype(linear.bias.dtype))

    def _fit_norm(self, node: Node) -> None:
        """Gives a batch norm's output the full model's mean, and nearer its spread."""
        facts = self._narrow.facts[node]
        if facts.norm is None or facts.offset is None:
            return
        x, target = map(
            np.concatenate, zip(*self._norm_rows(node, facts.offset.axis), strict=True)
        )
        scale, _ = batch_norms.affine(facts.norm)
        if facts.norm.gamma is not None:
            spread = np.abs(scale) * x.std(axis=0)
            ratio = (target.std(axis=0) + 1e-12) / (spread + 1e-12)
            scale = scale * np.clip(ratio, 1 / 3, 3) ** 0.5
        batch_norms.set_affine(
            facts.norm, scale, target.mean(axis=0) - scale * x.mean(axis=0), x
        )

    def _norm_rows(self, node: Node, axis: int) -> Iterator[Sequence[np.ndarray]]:
        chunks = self._affordable(node)
        each = math.ceil(_NORM_ROWS / sum(chunk.size for chunk in chunks))
        for _, full, narrow in chunks:
            (read,) = narrow.get(node.inputs[:1])
            (wanted,) = full.get(self._originals[node].outputs[:1])
            x, target = (np.moveaxis(as_array(y), axis, -1) for y in (read, wanted))
            is_sequence = x.ndim == 3 and axis % 3 == 2
            valid = narrow.unpadded(node.inputs[0], read) if is_sequence else None
            picks = pick_places(len(x), x.shape[1:-1], each, self._rng, valid)
            units = self._narrow.units.get(node.outputs[0])
            along = units is not None and units.axis == axis % x.ndim
            yield x[picks], target[picks][:, self._kept(node) if along else slice(None)]
