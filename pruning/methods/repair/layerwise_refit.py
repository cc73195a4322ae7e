"""Refits a narrow model to the full one, layer by layer from input to output.

Each layer reads what the narrow model gives so far, and aims at what the full model
gives, so that it also corrects the errors before it (He et al. 2017). Where its
branch joins a shortcut, it aims at their sum. Where the next block is dropped, it aims
at that block's output.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from unitprune.backend.tensors import Tensor, as_array
from unitprune.graph.execution.cursor import Cursor
from unitprune.graph.execution.network import Network
from unitprune.graph.execution.nodes import Entry, Node
from unitprune.graph.groups import blocks
from unitprune.graph.groups.blocks import Block
from unitprune.graph.groups.flow import Norm, Role
from unitprune.graph.groups.linear import Linear
from unitprune.graph.groups.structure import Structure
from unitprune.graph.surgery.edits import Edits
from unitprune.graph.surgery.rebuilt import Rebuilt
from unitprune.inputs.examples import Examples
from unitprune.methods.repair import batch_norms, constraints, patterns, ridge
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
_EXAMPLES_PER_SPARE = 8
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


def _steps(structure: Structure, edits: Edits) -> list[Node]:
    """The linear layers and batch norms that the edits affect, in order.

    Of two branches that join, the shallower goes first. The deeper has more
    weights with which to correct their sum.
    """
    network, facts = structure.network, structure.facts
    consumers = structure.consumers_of(structure.cut_groups(edits.keep))
    heirs = [x for block in edits.dropped for x in _last_products(structure, block)]
    joins = [block.join for block in edits.dropped]
    changing = network.downstream([*consumers, *edits.ranks, *heirs, *joins])
    depths: dict[Node, int] = {}
    for node in network.nodes:
        before = (depths[network.makers[t]] for t in node.inputs if t in network.makers)
        depths[node] = max(before, default=0) + 1
    return [
        node
        for node in sorted(structure.every_node, key=lambda n: depths[n.host or n])
        if (node.host or node) in changing
        and not network.is_shared(node)
        and None not in network.specs[(node.host or node).outputs[0]].shape
        and (facts[node].norm or getattr(facts[node].linear, "fit", None) == "any")
    ]


def _last_products(structure: Structure, block: Block) -> list[Node]:
    """The products that make a block's input, up to the sum before it."""
    network, found = structure.network, []
    waiting = [(blocks.source(network, block.shortcut), False)]
    while waiting:
        tensor, is_past_sum = waiting.pop()
        if (maker := network.makers.get(tensor)) is None:
            continue
        is_sum = len(maker.inputs) > 1
        if structure.facts[maker].linear:
            found.append(maker)
        elif structure.facts[maker].role is Role.POINTWISE and not (
            is_sum and is_past_sum
        ):
            waiting += [(each, is_sum or is_past_sum) for each in maker.inputs]
    return found


def _stand_ins(structure: Structure, dropped: Sequence[Block]) -> dict[Node, Node]:
    """For each node whose output only fed a dropped block, that block's sum.

    The node now stands in for the block, so it can aim at what the block gave.
    """
    network, found = structure.network, {}
    for block in dropped:
        tensor = blocks.source(network, block.shortcut)
        readers, maker = set(network.readers[tensor]), network.makers.get(tensor)
        own = (x for x in readers - block.nodes if isinstance(x.op, Entry))
        if (
            maker is None
            or tensor in network.outputs
            or readers - block.nodes - set(own)
        ):
            continue
        facts = structure.facts[maker]
        if block.activation and facts.role is Role.POINTWISE:
            before = network.makers.get(maker.inputs[0])
            maker = before if before and network.only_reader(before) else None
        elif facts.activation not in (None, "linear"):
            continue
        if maker is not None:
            found[maker] = block.join
    return found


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


class _Refit:
    def __init__(self, rebuilt: Rebuilt, examples: Examples, seed: int) -> None:
        wide, narrow, keep = rebuilt.original, rebuilt.structure, rebuilt.edits.keep
        self._wide, self._narrow, self._keep = wide, narrow, keep
        copies = rebuilt.nodes
        self._originals = {copy: node for node, copy in copies.items()}
        self.steps = [
            copies[node] for node in _steps(wide, rebuilt.edits) if node in copies
        ]
        self.pending = set(self.steps)
        self._stand_ins = _stand_ins(wide, rebuilt.edits.dropped)
        self._constraints = constraints.Constraints(rebuilt)
        self._peaks = _peak_bytes(wide.network)
        self._rng = np.random.default_rng(seed)
        self._chunks = [
            (
                chunk.size,
                Cursor(wide.network, chunk.inputs),
                Cursor(narrow.network, chunk.inputs),
            )
            for chunk in examples.chunks(wide.network.chunk_size())
        ]

    def fit(self, node: Node) -> None:
        """Fits a layer of the narrow model, and with it the rest of its tail."""
        self.pending.remove(node)
        if not self._narrow.facts[node].linear:
            return self._fit_norm(node)
        tail = patterns.find_tail(self._narrow, node, self.pending)
        self.pending.discard(tail.norm)
        design = DesignMatrix(self._narrow, node)
        with blas.threads_for(len(design.ids)):
            self._fit_linear(tail, design)

    def constrain(self) -> None:
        """Enforces constraints now, so that the layers still to be fitted make up."""
        products = (self._narrow.facts[node].linear for node in self.pending)
        self._constraints.enforce(but=(x.kernel.variable for x in products if x))

    def _affordable(self, node: Node) -> list[tuple[int, Cursor, Cursor]]:
        """The first chunks, as many as can be cached from here on."""
        each = 2 * self._peaks[self._originals[node.host or node]] * self._chunks[0][0]
        return self._chunks[: max(1, _CACHE_BYTES // each)]

    def _kept(self, copy: Node) -> np.ndarray | slice:
        """Which of the full model's outputs there the narrow one has."""
        node = self._originals[copy]
        if linear := self._wide.facts[node].linear:
            return self._keep[linear.outputs]
        units = self._wide.units.get(node.outputs[0])
        return slice(None) if units is None else self._keep[units.ids]

    def _target(self, tail: patterns.Tail, cursor: Cursor) -> Tensor:
        node = self._originals[tail.end]
        while node in self._stand_ins:
            node = self._stand_ins[node]
        facts = self._wide.facts[node]
        if facts.linear and node.host:  # Its bias may hold another product's repair.
            return facts.linear.apply(cursor.get(node.inputs)[0])
        if facts.linear and facts.activation != "linear" and not tail.rectified:
            (x,) = cursor.get(node.inputs[:1])
            return facts.linear.add_bias(facts.linear.apply(x))
        return cursor.get(node.outputs)[0]

    def _rows(
        self, tail: patterns.Tail, design: DesignMatrix
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        """Sampled inputs, targets and added terms, and the number of spare rows."""
        chunks, columns = self._affordable(tail.node), len(design.ids)
        size, width = sum(chunk[0] for chunk in chunks), design.linear.kernel.shape[-1]
        wanted = _rows_wanted(columns, width)
        each = min(max(1, wanted // size), design.positions)
        size = min(size, wanted)
        x, target, added = (
            np.zeros((size * each, n), np.float32) for n in (columns, width, width)
        )
        start, kept = 0, self._kept(tail.node)
        for _, full, cut in chunks:
            if start == len(x):
                break
            rows, picks = design.pick(cut, each, self._rng)
            others = cut.get(tail.others)
            picks = tuple(index[: len(x) - start] for index in picks)
            part = slice(start, start + len(picks[0]))
            x[part] = rows[: len(picks[0])]
            target[part] = design.at(self._target(tail, full), picks)[:, kept]
            for other in others:
                added[part] += design.at(other, picks)
            start = part.stop
        spare = size // _EXAMPLES_PER_SPARE * each * start // len(x)
        return x[:start], target[:start], added[:start], spare

    def _fit_linear(self, tail: patterns.Tail, design: DesignMatrix) -> None:
        linear, old = design.linear, design.matrix().astype(np.float32)
        norm = self._narrow.facts[tail.norm].norm if tail.norm else None
        scale, offset = batch_norms.affine(norm) if norm else (np.ones(old.shape[1]), 0)
        own_bias = 0 if linear.bias is None else linear.bias.numpy()
        weights = (old * scale).astype(np.float32)
        bias = np.zeros_like(weights[0]) + (own_bias * scale + offset).astype(
            np.float32
        )
        intercept = norm is not None or linear.bias is not None
        x, target, added, spare = self._rows(tail, design)
        sample = x[:: math.ceil(len(x) / _NORM_ROWS)].copy()
        ceiling = None
        if tail.node.host:
            target += own_bias
        if tail.rectified:
            ceiling = np.where(target > 0, np.float32(np.inf), np.float32(0))
            np.maximum(target, 0, out=target)
        if tail.others:
            target -= added
        task = ridge.Task(target, ceiling, spare, intercept)
        weights, bias = ridge.solve(x, weights, bias, task)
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
            lengths = np.linalg.norm(weights, axis=0), np.linalg.norm(old, axis=0)
            scale = np.where(
                np.all(lengths, axis=0), lengths[0] / (lengths[1] + 1e-30), 1
            )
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
        """Gives a batch norm's output the mean and spread of the full model's."""
        facts = self._narrow.facts[node]
        if facts.norm is None or facts.offset is None:
            return
        x, target = map(
            np.concatenate, zip(*self._norm_rows(node, facts.offset.axis), strict=True)
        )
        scale, _ = batch_norms.affine(facts.norm)
        if facts.norm.gamma is not None:
            spreads = np.abs(scale) * x.std(axis=0), target.std(axis=0)
            scale = (
                scale
                * np.clip((spreads[1] + 1e-12) / (spreads[0] + 1e-12), 1 / 3, 3) ** 0.5
            )
        batch_norms.set_affine(
            facts.norm, scale, target.mean(axis=0) - scale * x.mean(axis=0), x
        )

    def _norm_rows(self, node: Node, axis: int) -> Iterator[Sequence[np.ndarray]]:
        chunks = self._affordable(node)
        each = math.ceil(_NORM_ROWS / sum(chunk[0] for chunk in chunks))
        for _, full, cut in chunks:
            pair = (
                cut.get(node.inputs[:1])[0],
                full.get(self._originals[node].outputs)[0],
            )
            x, target = (np.moveaxis(as_array(values), axis, -1) for values in pair)
            picks = pick_places(
                len(x),
                x.shape[1:-1],
                each,
                self._rng,
                cut.unpadded(node.inputs[0], pair[0])
                if x.ndim == 3 and axis % 3 == 2
                else None,
            )
            units = self._narrow.units.get(node.outputs[0])
            along = units is not None and units.axis == axis % x.ndim
            yield x[picks], target[picks][:, self._kept(node) if along else slice(None)]
