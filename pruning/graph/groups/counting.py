"""Measures what no rule declares: open sizes, and the MACs of any call."""

import dataclasses
import warnings
from collections.abc import Collection
from typing import Any

import keras
import numpy as np

from unitprune.backend import keras_internals, sequence_masks
from unitprune.backend.macs import counter
from unitprune.graph.execution import tolerance
from unitprune.graph.execution.network import Network
from unitprune.graph.execution.nodes import Node


def with_sizes(network: Network) -> Network:
    """Fills in, from a probe, the sizes that layers leave open in their outputs."""
    specs = list(network.specs)
    unsized = [t for t, x in enumerate(specs) if x is not None and None in x.shape]
    if not unsized:
        return network
    try:
        with keras.StatelessScope():
            found = network.run(network.feed(tolerance.probe(network, None)), unsized)
    except Exception:  # A user's layer can raise anything. The MACs stay unknown.
        return network
    for tensor, x in zip(unsized, found, strict=True):
        if x is not None and x.shape and None not in x.shape:  # As a ragged one has.
            rows = max(1, x.shape[0] * network.batch_size // network.probe_size)
            specs[tensor] = keras.KerasTensor((rows, *x.shape[1:]), specs[tensor].dtype)
    return dataclasses.replace(network, specs=tuple(specs))


def call_macs(network: Network, node: Node) -> int | None:
    """The MACs of a call for the network's batch, or None if they cannot be known."""
    masked = network.masked.intersection(node.inputs)
    # Try with masks and without: a layer can need one, or be unable to take one.
    for tensors in (masked, ()) if masked else [()]:
        try:
            return _count(network, node, tensors)
        except Exception:  # A user's layer can raise anything.
            continue
    return None


def _count(network: Network, node: Node, masked: Collection[int]) -> int:
    if isinstance(node.op, keras.Layer):  # Whatever `call` stores goes to a copy.
        node = dataclasses.replace(node, op=keras_internals.shallow_copy(node.op))

    def call(xs: list[Any]) -> list[Any]:
        inputs = [
            sequence_masks.with_mask(x, keras.ops.ones(tuple(x.shape[:-1]), "bool"))
            if tensor in masked
            else x
            for tensor, x in zip(node.inputs, xs, strict=True)
        ]
        return node(inputs, as_it_is=True)

    # Around the trace, so that weights that are built late get real values.
    with keras.StatelessScope(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return counter.count(call, [_probe(network.specs[t]) for t in node.inputs])


def _probe(spec: keras.KerasTensor) -> Any:
    """Values from 0 to 1. Integers are 1, which is a real token and no padding."""
    if "float" in spec.dtype:
        values = np.random.default_rng(0).random(spec.shape, np.float32)
    else:
        values = np.ones(spec.shape, str if spec.dtype == "string" else spec.dtype)
    return keras.ops.convert_to_tensor(values, spec.dtype)
