"""Holds pruned units and single weights at zero, in place, while a model trains."""

import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import keras
import numpy as np

from unitprune import backend
from unitprune.backend import keras_internals, optimizer_slots
from unitprune.backend.tensors import Tensor
from unitprune.graph.groups.structure import Group, Keep, Structure


class Mask(keras.constraints.Constraint):
    """The constraint on one variable that zeroes its pruned weights.

    It is a product of factors: one for each axis with units, and one for single
    weights. They are variables, so on TensorFlow they change without a new trace.

    Attributes:
        variable: The variable.
        inner: The constraint that it had before, which still applies.
        live: For each axis with units, True where they stay.
        holds: For each holder, such as a recipe's modifier, True for the single
            weights that stay.
        models: The models that it was prepared in, whose optimizers it follows.
    """

    def __init__(self, variable: keras.Variable) -> None:
        self.variable, self.inner = variable, variable.constraint
        self.live: dict[int, np.ndarray] = {}
        self.holds: dict[Any, np.ndarray] = {}
        self.models: weakref.WeakSet[keras.Model] = weakref.WeakSet()
        # By axis. The factor for single weights has the key None.
        self._factors: dict[int | None, keras.Variable] = {}

    def __call__(self, w: Tensor) -> Tensor:
        self._mask_averages()
        if self.inner is not None:
            # A norm constraint must not count weights that are about to go.
            w = self.inner(self.select(w))
        return self.select(w)

    def select(self, w: Tensor) -> Tensor:
        """Zeroes the masked weights, even those that are NaN."""
        w = keras.ops.convert_to_tensor(w, sparse=False)
        for factor in self._factors.values():
            w = backend.select(factor.value, w)
        return w

    def numpy(self) -> np.ndarray:
        """The mask in the variable's shape: True for the weights that stay."""
        ones = keras.ops.ones(self.variable.shape, self.variable.dtype)
        return keras.ops.convert_to_numpy(self.select(ones)).astype(bool)

    def prepare(self, axis: int | None) -> bool:
        """Adds the factor for an axis, or for single weights. Says if it is new."""
        if axis in self._factors:
            return False
        sizes = enumerate(self.variable.shape)
        shape = [size if axis in (None, each) else 1 for each, size in sizes]
        self._factors[axis] = keras.Variable(
            "ones", shape, self.variable.dtype, False, autocast=False, name="mask"
        )
        if axis is not None:
            self.live[axis] = np.ones(shape[axis], bool)
        return True

    def set_units(self, axis: int, live: np.ndarray) -> bool:
        """Sets which units stay along an axis. Says if that is a change."""
        if np.array_equal(live, self.live[axis]):
            return False
        self.live[axis] = live
        self._assign(axis, live)
        return True

    def hold(self, holder: Hashable, stays: np.ndarray | None) -> None:
        """Sets which single weights one holder keeps. None releases them all."""
        self.holds.pop(holder, None)
        if stays is not None:
            self.holds[holder] = stays
        combined = np.ones(self.variable.shape, bool)
        for each in self.holds.values():
            combined &= each
        self._assign(None, combined)

    def _mask_averages(self) -> None:
        """Keras averages weights before it constrains them, and `fit` ends on those.

        Doing this here reaches any optimizer that the model is compiled with later.
        """
        for model in self.models:
            for optimizer in optimizer_slots.members(getattr(model, "optimizer", None)):
                if optimizer.use_ema:
                    average = optimizer_slots.Slots(optimizer).average(self.variable)
                    if average is not None:
                        average.assign(self.select(average))

    def _assign(self, key: int | None, stays: np.ndarray) -> None:
        factor = self._factors[key]
        factor.assign(stays.reshape(factor.shape).astype(factor.dtype))


def masks(model: keras.Model) -> list[Mask]:
    """The masks on a model's weights."""
    return [w.constraint for w in model.weights if isinstance(w.constraint, Mask)]


def prepare(
    model: keras.Model, axes: Iterable[tuple[keras.Variable, int | None]]
) -> None:
    """Gives variables a mask for an axis, or with None for single weights."""
    added = False
    with backend.scope(model):
        for variable, axis in axes:
            if not isinstance(variable.constraint, Mask):
                variable.constraint = Mask(variable)
            variable.constraint.models.add(model)
            added |= variable.constraint.prepare(axis)
    if added and model.compiled:
        # A step that `fit` has already traced would ignore the new constraints.
        model.make_train_function(force=True)


def attach(structure: Structure, groups: Iterable[Group]) -> None:
    """Puts masks on the groups' weights. Nothing is zeroed yet."""
    concerned = ~structure.keep_all()
    for group in groups:
        concerned[group.ids] = True
    prepare(
        structure.model,
        (
            (weight.variable, axis)
            for weight in structure.weights.values()
            for axis, ids in enumerate(weight.axes)
            if weight.masked and ids is not None and concerned[ids].any()
        ),
    )


def _masked_axes(structure: Structure) -> list[tuple[Mask, int, Any]]:
    """Each mask's axes with units, and the units along them."""
    return [
        (weight.variable.constraint, axis, weight.axes[axis])
        for weight in structure.weights.values()
        if isinstance(weight.variable.constraint, Mask)
        for axis in weight.variable.constraint.live
    ]


def current(structure: Structure) -> Keep:
    """The units that the model's masks keep."""
    keep = structure.keep_all()
    for mask, axis, ids in _masked_axes(structure):
        keep[ids[~mask.live[axis]]] = False
    return keep


def apply(structure: Structure, keep: Keep) -> None:
    """Masks the units that `keep` leaves out. A masked unit never returns."""
    assign(structure, keep & current(structure))


def assign(structure: Structure, keep: Keep) -> None:
    """Masks exactly the units that `keep` leaves out."""
    attach(structure, structure.cut_groups(keep))
    axes = _masked_axes(structure)
    changed = {id(m): m for m, axis, ids in axes if m.set_units(axis, keep[ids])}
    enforce(structure.model, list(changed.values()))


def enforce(model: keras.Model, changed: Sequence[Mask]) -> None:
    """Zeroes the masked weights now, and the optimizer's state for them."""
    slots = optimizer_slots.Slots(model.optimizer if model.compiled else None)
    for mask in changed:
        for variable in (mask.variable, *slots.maskable(mask.variable)):
            variable.assign(mask.select(variable))
    if changed and model.compiled and keras.backend.backend() == "jax":
        # JAX freezes the masks into the traced step, as they are not the model's.
        model.make_train_function(force=True)


def guard(optimizer: keras.Optimizer) -> None:
    """Makes an optimizer drop masked gradients, for as long as the masks last."""
    if optimizer.apply.__module__ == __name__:
        return
    apply_unmasked = optimizer.apply

    def apply_masked(grads: Any, trainable_variables: Any = None) -> Any:
        variables = list(trainable_variables or optimizer_slots.variables_of(optimizer))
        found = [
            v.constraint if isinstance(v.constraint, Mask) else None for v in variables
        ]
        grads = [
            grad if mask is None or grad is None else mask.select(grad)
            for grad, mask in zip(grads, found, strict=True)
        ]
        return apply_unmasked(grads, trainable_variables)

    keras_internals.patch(optimizer, apply=apply_masked)
