"""Checks that the graphs of opened layers compute what the layers themselves do."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from unitprune import backend
from unitprune.backend import isolation, sequence_masks
from unitprune.backend.tensors import Tensor
from unitprune.graph.execution import tolerance
from unitprune.graph.execution.network import Network
from unitprune.graph.execution.nodes import Node, Scope, Step, Whole, refs


@isolation.one_seed()
@backend.full_precision()
def first_mismatch(network: Network, probe: Sequence[np.ndarray]) -> Any:
    """The innermost layer whose parts differ from it on some examples, or None."""
    opened = list(_opened_calls(network.root))
    if not opened:
        return None
    values = network.feed(probe)
    ends = {t for node, outputs, _ in opened for t in (*node.inputs, *outputs)}
    # Attention takes the masks off its inputs, so they are noted as they are made.
    masks: dict[int, Tensor] = {}
    running: list[Node] = []

    def call(node: Node, xs: list[Tensor]) -> list[Tensor]:
        running.append(node)
        results = node(xs)
        for tensor, x in zip(node.outputs, results, strict=True):
            if tensor in ends:
                values[tensor] = x
                masks[tensor] = (
                    sequence_masks.mask_of(x) if tensor in network.masked else None
                )
        return results

    try:
        network.run(dict(values), sorted(ends), call)
    except Exception:  # A user's layer can raise anything.
        inside = (node.op for node, _, nodes in opened if running[-1] in nodes)
        if (culprit := next(inside, None)) is None:
            raise
        return culprit
    limit = tolerance.of(network)
    for node, outputs, _ in opened:
        xs = [sequence_masks.with_mask(values[t], masks.get(t)) for t in node.inputs]
        expected = node(xs)
        for tensor, x in zip(outputs, expected, strict=True):
            mask = sequence_masks.mask_of(x) if tensor in network.masked else None
            pairs = [(x, values[tensor])]
            if tensor not in network.outputs:  # Nothing reads an output's mask.
                pairs.append((mask, masks.get(tensor)))
            if any(tolerance.problem(*pair, limit) for pair in pairs):
                return node.op
    return None


def _opened_calls(step: Step) -> Iterator[tuple[Node, tuple[int, ...], set[Node]]]:
    """Each opened call as a node, with its outputs and its parts. Inner ones first."""
    if isinstance(step, Node):
        return
    for each in step.steps:
        yield from _opened_calls(each)
    if isinstance(step, Scope) and step.opened is not None:
        yield (
            Node(step.model, (), step.opened, ()),
            refs(step.result),
            set(_nodes(step)),
        )


def _nodes(step: Step) -> Iterator[Node]:
    if isinstance(step, Scope | Whole):
        for each in step.steps:
            yield from _nodes(each)
    else:
        yield step
