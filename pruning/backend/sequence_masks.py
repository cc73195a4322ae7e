"""The masks of padded sequences, which Keras hides on their tensors."""

from typing import Any

import keras

from unitprune.backend import sublayers
from unitprune.backend.tensors import Tensor


class _Probe(keras.Layer):
    """Returns its input. Keras hands it the mask, and puts that on the output."""

    def __init__(self) -> None:
        super().__init__(autocast=False, name="mask_probe")
        self.supports_masking = self.built = True
        self.note: Any = lambda mask: None

    def call(self, x: Tensor, mask: Tensor = None) -> Tensor:
        self.note(mask)
        return x


def mask_of(x: Tensor) -> Tensor:
    """A tensor's mask, or None."""
    probe, found = _Probe(), list[Tensor]()
    probe.note = found.append
    probe(x)
    return found[0]


def with_mask(x: Tensor, mask: Tensor) -> Tensor:
    """A tensor with a mask on it, unless that is None."""
    return x if mask is None else _Probe()(x, mask=mask)


def starts_mask(op: Any) -> bool:
    """Whether a layer, or one inside it, may mask what had no mask."""
    return isinstance(op, keras.Layer) and any(
        getattr(layer, "mask_zero", False)
        or isinstance(layer, keras.layers.Masking)
        or not type(layer).compute_mask.__module__.startswith("keras.")
        for _, layer in sublayers.walk(op)
    )
