"""Sparsity training: penalties that drive whole units towards zero.

They are Keras callbacks. A penalty is added to the loss of training steps, and the
model keeps no trace of it.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import gin
import keras
import numpy as np

from unitprune.backend import keras_internals
from unitprune.backend.tensors import Tensor
from unitprune.graph.groups import discovery
from unitprune.graph.groups.structure import Structure
from unitprune.methods.scoring.layer_choice import free_groups
from unitprune.training import distribution
from unitprune.training.hooks import Hook, Logs
from unitprune.utils import checks, names

# Under the square root, so that a unit which has reached zero has a gradient.
_EPSILON = 1e-12

Penalty = Callable[[], Tensor]


class SparsityRegularizer(Hook):
    """Adds `strength` times a penalty to the loss, while a model trains.

    Args:
        strength: The penalty's factor.
        exclude: Layers whose units are not penalised, as for `prune`.
        data: Examples, needed only where the model leaves its input size open.
    """

    def __init__(self, strength: float, exclude: Any, data: Any) -> None:
        super().__init__()
        checks.non_negative(strength=strength)
        self.strength, self.exclude = float(strength), names.listed(exclude)
        self._data, self._undo = data, contextlib.ExitStack()
        self._structure: Structure | None = None
        self._penalty: Penalty | None = None

    def prepare(self, structure: Structure) -> None:
        """Finds the weights to penalise. Training does so, if nobody has before."""
        free = ~structure.keep_all()
        for group in free_groups(structure, self.exclude):
            free[group.ids] = True
        self._structure, self._penalty = structure, self._penalty_of(structure, free)

    def _penalty_of(self, structure: Structure, free: np.ndarray) -> Penalty:
        """The penalty of the units for which `free` is True."""
        raise NotImplementedError

    def on_train_begin(self, logs: Logs = None) -> None:
        self._undo.close()  # An interrupted `fit` never reports its end.
        model = self.model
        if self._structure is None or self._structure.model is not model:
            self.prepare(discovery.open_model(model, self._data)[0])
        plain_loss, active = model.compute_loss, [self._penalty]
        # Each replica's loss is its share of the whole.
        factor = self.strength / distribution.replicas(model)

        def compute_loss(*arguments: Any, **named: Any) -> Tensor:
            loss = plain_loss(*arguments, **named)
            for penalty in filter(None, active if named.get("training", True) else ()):
                loss = loss + keras.ops.cast(factor * penalty(), loss.dtype)
            return loss

        self._undo = keras_internals.patch(model, compute_loss=compute_loss)
        self._undo.callback(active.clear)  # Another callback may hold the function.
        model.make_train_function(force=True)

    def on_train_end(self, logs: Logs = None) -> None:
        self._undo.close()
        self.model.make_train_function(force=True)


@gin.register(denylist=["data"])
class NetworkSlimming(SparsityRegularizer):
    """The sum of the sizes of the batch-norm scales. Prune by `bn_scale` afterwards.

    Liu et al. 2017, "Learning Efficient Convolutional Networks through Network
    Slimming". The arguments are those of `GroupLasso`.
    """

    def __init__(
        self, strength: float = 1e-4, exclude: Any = (), data: Any = None
    ) -> None:
        super().__init__(strength, exclude, data)

    def _penalty_of(self, structure: Structure, free: np.ndarray) -> Penalty:
        scales = {id(f.norm.gamma) for f in structure.facts.values() if f.norm}
        terms = [
            (variable, free[ids].astype(np.float32))
            for variable, _, ids in _unit_axes(structure, free)
            if id(variable) in scales
        ]
        if not terms:
            raise ValueError(
                "Network slimming needs a trainable batch norm with a scale after a "
                f"layer that can be pruned, and {structure.model.name!r} has none. "
                "Use `GroupLasso`."
            )
        return lambda: sum(
            keras.ops.sum(keras.ops.abs(keras.ops.cast(scale, "float32")) * counts)
            for scale, counts in terms
        )


@gin.register(denylist=["data"])
class GroupLasso(SparsityRegularizer):
    """The sum over units of the L2 norm of all the weights that go with a unit.

    Those are its weights in every layer of its group: producers, norms and consumers.
    Prune by `group_magnitude` afterwards. Wen et al. 2016, "Learning Structured
    Sparsity in Deep Neural Networks", over the coupled groups of Fang et al. 2023.

    Args:
        strength: The penalty's factor in the loss.
        exclude: Layers whose units are not penalised, as for `prune`.
        data: Examples, needed only where the model leaves its input size open.
    """

    def __init__(
        self, strength: float = 5e-4, exclude: Any = (), data: Any = None
    ) -> None:
        super().__init__(strength, exclude, data)

    def _penalty_of(self, structure: Structure, free: np.ndarray) -> Penalty:
        axes = list(_unit_axes(structure, free))
        if not axes:
            raise ValueError(
                f"{structure.model.name!r} has no trainable units that can be pruned. "
                "`print(unitprune.analyze(model))` shows what is locked."
            )
        owners = np.concatenate([ids for *_, ids in axes]).astype(np.int32)

        def penalty() -> Tensor:
            parts = [_squares_along(variable, axis) for variable, axis, _ in axes]
            squares = keras.ops.segment_sum(
                keras.ops.concatenate(parts), owners, structure.unit_count
            )
            return keras.ops.sum(keras.ops.sqrt(squares + _EPSILON) * free.astype("f"))

        return penalty


def checked(regularizer: Any) -> SparsityRegularizer | None:
    """A regulariser that is given as itself or as its class. None stays None."""
    found = regularizer() if isinstance(regularizer, type) else regularizer
    if found is not None and not isinstance(found, SparsityRegularizer):
        raise ValueError(
            f"`regularizer` must be @NetworkSlimming or @GroupLasso, got {found!r}."
        )
    return found


def _unit_axes(
    structure: Structure, free: np.ndarray
) -> Iterator[tuple[keras.Variable, int, np.ndarray]]:
    """Each axis of a trainable weight that has any of these units, with its ids."""
    for weight in structure.weights.values():
        for axis, ids in enumerate(weight.axes):
            if weight.variable.trainable and ids is not None and free[ids].any():
                yield weight.variable, axis, ids


def _squares_along(variable: keras.Variable, axis: int) -> Tensor:
    squares = keras.ops.square(keras.ops.cast(variable, "float32"))
    others = [each for each in range(len(variable.shape)) if each != axis]
    return keras.ops.sum(squares, others) if others else squares
