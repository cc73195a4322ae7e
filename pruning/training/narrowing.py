"""Trains a narrow copy in place of a masked model, wherever that is faster."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from unitprune import backend
from unitprune.backend import optimizer_slots
from unitprune.graph.groups import costs
from unitprune.graph.groups.structure import Keep, Structure
from unitprune.graph.surgery import rebuild
from unitprune.graph.surgery.edits import Edits
from unitprune.methods import masks
from unitprune.training import kernels
from unitprune.training.hooks import Hook, Logs

# A new copy needs a new trace, so it must pay: it has at most this share of the MACs,
# and saves at least this many in a batch.
_MOST_MACS_LEFT = 0.8
_LEAST_MACS_SAVED = 5e7


def fast_widths(structure: Structure, keep: Keep) -> Keep:
    """`keep`, with enough masked units to give each group a width that trains fast."""
    wider = keep.copy()
    for group in structure.cut_groups(keep):
        missing = -int(keep[group.ids].sum()) % kernels.VECTOR
        wider[group.start + np.flatnonzero(~keep[group.ids])[:missing]] = True
    return wider


class Narrowing(Hook):
    """Trains the copy, and passes the weights between it and the masked model.

    The masked model stays the one that is scored, logged and saved, so hooks call
    `catch_up` before they look at it. Which units the copy has depends only on the
    masks so far, and is saved, so a resumed run computes the same.

    Args:
        structure: The masked model, compiled.
        batch_size: That of training.
        use: Makes the loop train another model.
    """

    def __init__(
        self, structure: Structure, batch_size: int, use: Callable[[keras.Model], None]
    ) -> None:
        super().__init__()
        self._structure, self._batch_size, self._use = structure, batch_size, use
        self._trained = structure.keep_all()
        self._copy: keras.Model | None = None
        self._narrow_variables: dict[int, keras.Variable] = {}
        self._copy_is_newer, self._model_is_newer = False, True

    def get_state(self) -> dict[str, Any]:
        return {"trained_units": self._trained}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._trained = np.asarray(state["trained_units"], bool)

    def bring_back(self, changes: bool = False) -> None:
        """Updates the masked model. With `changes`, the caller will then alter it."""
        self._model_is_newer |= changes
        if self._copy_is_newer:
            self._copy_is_newer = False
            for weight, full, narrow in self._pairs():
                value = keras.ops.convert_to_numpy(narrow)
                if value.shape != tuple(full.shape):
                    whole = keras.ops.convert_to_numpy(full)
                    whole[self._kept_indices(weight)] = value
                    value = whole
                full.assign(value)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._model_is_newer:
            self._model_is_newer = False
            self._update_copy()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._copy_is_newer = self._copy is not None

    def on_train_end(self, logs: Logs = None) -> None:
        self.bring_back()

    def _update_copy(self) -> None:
        structure = self._structure
        keep = fast_widths(structure, masks.current(structure))
        before, after = (costs.macs(structure, each) for each in (self._trained, keep))
        if (
            after <= _MOST_MACS_LEFT * before
            and (before - after) * self._batch_size >= _LEAST_MACS_SAVED
        ):
            self._trained, self._copy = keep, None
        if self._trained.all():
            return
        if self._copy is None:
            self._build()
        for weight, full, narrow in self._pairs():
            value = keras.ops.convert_to_numpy(full)
            narrow.assign(
                value
                if full.shape == narrow.shape
                else value[self._kept_indices(weight)]
            )
        for mask in masks.masks(structure.model):
            narrow_mask = self._narrow_variables[id(mask.variable)].constraint
            for axis, live in mask.live.items():
                narrow_mask.set_units(
                    axis, live[self._kept_indices(mask.variable)[axis].ravel()]
                )

    def _build(self) -> None:
        model = self._structure.model
        narrow = rebuild.rebuild(self._structure, Edits(self._trained))
        self._copy = narrow.model
        self._narrow_variables = dict(narrow.variables)
        trained = optimizer_slots.variables_of(model.optimizer)
        with backend.scope(model):
            optimizer = optimizer_slots.like(model.optimizer)
            optimizer.build([self._narrow_variables[id(weight)] for weight in trained])
            narrow.model.compile(optimizer, jit_compile=False, auto_scale_loss=False)
        masked_axes = (
            (self._narrow_variables[id(m.variable)], x)
            for m in masks.masks(model)
            for x in m.live
        )
        masks.prepare(narrow.model, masked_axes)
        self._use(narrow.model)

    def _kept_indices(self, weight: keras.Variable) -> tuple[np.ndarray, ...]:
        """The indices of the entries of a weight that the copy has."""
        axes = zip(weight.shape, self._structure.weights[id(weight)].axes, strict=True)
        return np.ix_(
            *(
                np.arange(n) if ids is None else np.flatnonzero(self._trained[ids])
                for n, ids in axes
            )
        )

    def _pairs(self) -> Iterator[tuple[Any, keras.Variable, keras.Variable]]:
        """Each variable, the optimizer's too: its weight, itself and its copy."""
        model, copy = self._structure.model, self._copy
        if copy is None:
            return
        full, narrow = (
            optimizer_slots.Slots(model.optimizer),
            optimizer_slots.Slots(copy.optimizer),
        )
        for variable in model.variables:
            if (copied := self._narrow_variables.get(id(variable))) is not None:
                yield variable, variable, copied
                for kind, slot in full.of(variable).items():
                    yield variable, slot, narrow.of(copied)[kind]
        for pair in zip(
            full.others(model.optimizer), narrow.others(copy.optimizer), strict=True
        ):
            yield None, *pair
