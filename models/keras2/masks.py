"""Carries padding masks past recurrent layers, which Keras 2 did and 3.16 does not."""

import inspect
from collections.abc import Iterable
from typing import Any

import keras

_PASSED_MASKS = (
    keras.layers.RNN,
    keras.layers.Bidirectional,
    keras.layers.TimeDistributed,
)


def _drops_mask(layer: Any) -> bool:
    gives_steps = getattr(layer, "return_sequences", True)
    return (
        isinstance(layer, _PASSED_MASKS) and gives_steps and not layer.supports_masking
    )


def _makes_mask(layer: Any) -> bool:
    return isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False)


class Masks:
    """Calls one graph's layers, with masks as arguments if Keras would lose them.

    Attributes:
        needed: Whether it would, among these layers.
    """

    def __init__(self, layers: Iterable[Any]) -> None:
        layers = list(layers)
        self.needed = any(map(_makes_mask, layers)) and any(map(_drops_mask, layers))
        self._masks: dict[str, keras.KerasTensor | None] = {}

    def call(self, layer: Any, x: Any, **arguments: Any) -> Any:
        """The layer's symbolic result."""
        if not self.needed or not isinstance(layer, keras.Layer):
            return layer(x, **arguments)
        mask = self._of(x)
        offered = {f"{name}_mask": self._of(each) for name, each in arguments.items()}
        offered.update(mask=mask, query_mask=mask)
        taken = inspect.signature(layer.call).parameters
        for name, each in offered.items():
            if name in taken and each is not None and arguments.get(name) is None:
                arguments[name] = each
        result = layer(x, **arguments)
        mask = arguments.get("mask", mask)
        if isinstance(layer, _PASSED_MASKS) and not _drops_mask(layer):
            return result
        passes = layer.supports_masking or _drops_mask(layer)
        if _makes_mask(layer) or (mask is not None and passes):
            kept = mask if _drops_mask(layer) else layer.compute_mask(x, mask)
            self._masks[keras.tree.flatten(result)[0].name] = kept
        return result

    def _of(self, x: Any) -> Any:
        masks = [
            self._masks.get(each.name) if isinstance(each, keras.KerasTensor) else None
            for each in keras.tree.flatten(x)
        ]
        if all(each is None for each in masks):
            return None
        return keras.tree.pack_sequence_as(x, masks)
