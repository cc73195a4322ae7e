"""Turns the two operands of a dot product so that dropping units is a truncated SVD.

In matrix factorisation, `u @ v` is the same for `u @ A` and `v @ inv(A).T`. Training
leaves `A` arbitrary, so every unit holds a share of every factor, and none can go. In
the basis of the singular vectors the units are uncorrelated and sorted. If `u` and `v`
are independent, keeping the first k is then the best there is (Eckart and Young 1936).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unitprune.backend.tensors import as_array, to_numpy
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.facts import Role
from unitprune.graph.groups.structure import Group, Structure
from unitprune.inputs.examples import Examples
from unitprune.methods.statistics.covariance import require_finite

# A share of the mean square. It bounds how far a direction that the sample lacks is
# stretched, and with that the rounding errors.
_RIDGE = 1e-4


class Operand(NamedTuple):
    """One input of a dot product, and the layer whose plain output it is."""

    tensor: int
    producer: Node


def dot_products(structure: Structure, groups: Sequence[Group]) -> list[list[Operand]]:
    """The two operands of each group that nothing but one dot product reads."""
    found = []
    for group in groups:
        hosts = {consumer.host for consumer in structure.consumers[group]}
        host = hosts.pop() if len(hosts) == 1 else None
        if host is None or not group.maskable:
            continue
        operands = [
            _operand(structure, group, x) for x in _operand_tensors(structure, host)
        ]
        if len(operands) == 2 and None not in operands:
            found.append([operand for operand in operands if operand])
    return found


def _operand_tensors(structure: Structure, node: Node) -> Sequence[int]:
    facts, network = structure.facts[node], structure.network
    if len(facts.sums) != 1:
        # A cosine changes with the basis.
        return () if getattr(node.op, "normalize", False) else facts.sums
    maker = network.makers[facts.sums[0]]
    is_product = structure.facts[maker].multiplies and network.only_reader(maker)
    return maker.inputs if is_product else ()


def _operand(structure: Structure, group: Group, tensor: int) -> Operand | None:
    """None unless the tensor is linear in weights that nothing else uses."""
    network, current = structure.network, tensor
    ids = np.arange(group.start, group.start + group.width)
    while (units := structure.units.get(current)) and np.array_equal(units.ids, ids):
        node = network.makers[current]
        facts = structure.facts[node]
        if not network.only_reader(node) or network.is_shared(node):
            return None
        if facts.made:
            is_linear = facts.activation in (None, "linear") and not facts.inner
            is_free = all(_is_free(structure, node, x) for x in facts.variables)
            return Operand(tensor, node) if is_linear and is_free else None
        if facts.role is not Role.ROUTING or not _is_linear(structure, node):
            return None
        current = node.inputs[0]
    return None


def _is_linear(structure: Structure, node: Node) -> bool:
    """Whether a routing operation only moves or averages values."""
    before, after = (
        math.prod(structure.network.specs[tensor].shape)
        for tensor in (node.inputs[0], node.outputs[0])
    )
    name = type(node.op).__name__
    moves = before == after and "Pool" not in name
    return moves or "Average" in name or name == "Mean"


def _is_free(structure: Structure, node: Node, variable: object) -> bool:
    """Whether a variable has no constraint or mask, and no other layer uses it."""
    return getattr(variable, "constraint", None) is None and not any(
        variable is each
        for other in structure.network.nodes
        if other is not node
        for each in structure.facts[other].variables
    )


def align(structure: Structure, groups: Sequence[Group], examples: Examples) -> None:
    """Changes the basis of these groups' dot products in place. The outputs stay."""
    for operands in dot_products(structure, groups):
        left, right = _moment_roots(structure, operands, examples)
        left_axes, singular, right_axes = np.linalg.svd(left.T @ right)
        for operand, root, axes in zip(
            operands, (left, right), (left_axes, right_axes.T), strict=True
        ):
            _transform(
                structure, operand, np.linalg.solve(root.T, axes) * singular**0.5
            )


def _moment_roots(
    structure: Structure, operands: Sequence[Operand], examples: Examples
) -> list[np.ndarray]:
    """For each operand, the Cholesky factor of its second moment, [units, units]."""
    network, tensors = structure.network, [operand.tensor for operand in operands]
    width = len(structure.units[tensors[0]].ids)
    sums, counts = np.zeros((2, width, width)), np.zeros(2)
    for chunk in examples.chunks(network.chunk_size()):
        values = network.run(network.feed(chunk.inputs), tensors)
        for index, (tensor, x) in enumerate(zip(tensors, values, strict=True)):
            rows = np.moveaxis(as_array(x), structure.units[tensor].axis, -1)
            rows = rows.reshape(-1, width).astype(np.float64)
            sums[index] += rows.T @ rows
            counts[index] += len(rows)
    require_finite(sums)
    return [
        np.linalg.cholesky(x + (_RIDGE * x.diagonal().mean() or 1) * np.eye(width))
        for x in sums / counts[:, None, None]
    ]


def _transform(structure: Structure, operand: Operand, matrix: np.ndarray) -> None:
    """Makes an operand `operand @ matrix`, in each weight axis that has its units."""
    ids = structure.units[operand.tensor].ids
    for variable in structure.facts[operand.producer].variables:
        for axis, own in enumerate(structure.weights[id(variable)].axes):
            if own is not None and np.array_equal(own, ids):
                value = np.moveaxis(to_numpy(variable.value), axis, -1) @ matrix
                variable.assign(np.moveaxis(value, -1, axis).astype(variable.dtype))
