"""The kernel of a layer that may have LoRA (Hu et al. 2021).

Such a layer computes with `kernel + alpha / rank * a @ b`. A cut slices all three, and
a repair goes into the frozen kernel, so the adapter stays as it was trained.
"""

from collections.abc import Sequence
from typing import Any

import keras

from unitprune.graph.groups.flow import Flow, Ids, Kernel


def declare_kernel(
    layer: Any, flow: Flow, axes: Sequence[Ids | None], name: str = "kernel"
) -> Kernel:
    """Declares the units along a kernel's last axes. Returns it as the layer uses it.

    Args:
        layer: A Dense, EinsumDense, convolution or Embedding.
        flow: The flow of its call.
        axes: As for `flow.weight`.
        name: The kernel's attribute.
    """
    if not getattr(layer, "lora_enabled", False):
        flow.weight(getattr(layer, name), axes)
        return getattr(layer, name)
    frozen = next(weight for weight in layer.weights if weight.name == name)
    a = getattr(layer, f"lora_{name}_a")
    b = getattr(layer, f"lora_{name}_b")
    flow.weight(frozen, axes)
    flow.weight(a, (*axes[:-1], None), scored=False)
    flow.weight(b, axes[-1:], scored=False)
    # Keras multiplies the two factors out in every call.
    flow.cost((*a.shape, b.shape[-1]), *axes)

    def update() -> Any:
        scale = layer.lora_alpha / layer.lora_rank
        return keras.ops.cast(scale * keras.ops.matmul(a, b), frozen.dtype)

    return flow.view(
        frozen, frozen.shape, lambda x: x + update(), lambda x: x - update()
    )
