"""Holds pruned units at zero, in place, while a model trains."""

from collections.abc import Iterable

import keras
import numpy as np

from unitprune.graph.backend import Tensor
from unitprune.graph.flow import Weight
from unitprune.graph.structure import Group, Keep, Structure


class Mask(keras.constraints.Constraint):
    """The constraint on one variable that zeroes the weights of pruned units.

    Attributes:
        variable: The variable.
        inner: The constraint that it had before, which still applies.
        axes: For each axis with units, a bool variable that is True where they
            stay. Being variables, they change without a new trace.
    """

    def __init__(self, weight: Weight) -> None:
        self.variable = weight.variable
        self.inner = weight.variable.constraint
        self.axes = {
            axis: keras.Variable(
                np.ones(len(ids), bool), dtype="bool", trainable=False, name="mask"
            )
            for axis, ids in enumerate(weight.axes)
            if ids is not None
        }

    def __call__(self, w: Tensor) -> Tensor:
        if self.inner is not None:
            # A norm constraint must not count weights that are about to go.
            w = self.inner(self.select(w))
        return self.select(w)

    def select(self, w: Tensor) -> Tensor:
        """Zeroes the masked weights, even those that are NaN."""
        w = keras.ops.convert_to_tensor(w)
        rank, zero = len(w.shape), keras.ops.zeros((), w.dtype)
        for axis, live in self.axes.items():
            shape = [-1 if each == axis else 1 for each in range(rank)]
            w = keras.ops.where(keras.ops.reshape(live, shape), w, zero)
        return w

    def numpy(self) -> np.ndarray:
        """The mask in the variable's shape: True for the weights that stay."""
        ones = keras.ops.ones(self.variable.shape)
        return keras.ops.convert_to_numpy(self.select(ones)).astype(bool)


def masks(model: keras.Model) -> list[Mask]:
    """The masks on a model's weights."""
    return [w.constraint for w in model.weights if isinstance(w.constraint, Mask)]


def attach(structure: Structure, groups: Iterable[Group]) -> None:
    """Puts masks on the groups' weights. Nothing is zeroed yet."""
    concerned = ~structure.keep_all()
    for group in groups:
        concerned[group.ids] = True
    bare = [
        weight
        for weight in structure.weights.values()
        if weight.masked
        and not isinstance(weight.variable.constraint, Mask)
        and any(ids is not None and concerned[ids].any() for ids in weight.axes)
    ]
    for weight in bare:
        weight.variable.constraint = Mask(weight)
    model = structure.model
    if bare and model.compiled:
        # A step that `fit` has already traced would ignore the new constraints.
        model.make_train_function(force=True)


def current(structure: Structure) -> Keep:
    """The units that the model's masks keep."""
    keep = structure.keep_all()
    for group, nodes in structure.producers.items():
        weight = structure.weights[id(structure.linear(nodes[0]).kernel)]
        mask, axis = weight.variable.constraint, len(weight.axes) - 1
        if isinstance(mask, Mask) and not group.locked:
            keep[weight.axes[axis]] = keras.ops.convert_to_numpy(mask.axes[axis])
    return keep


def apply(structure: Structure, keep: Keep) -> None:
    """Masks the units that `keep` leaves out. A masked unit never returns."""
    attach(structure, structure.cut_groups(keep))
    for weight in structure.weights.values():
        mask = weight.variable.constraint
        if not isinstance(mask, Mask):
            continue
        changed = False
        for axis, live in mask.axes.items():
            before = keras.ops.convert_to_numpy(live)
            after = before & keep[weight.axes[axis]]
            if (after != before).any():
                live.assign(after)
                changed = True
        if changed:
            weight.variable.assign(mask.select(weight.variable))
