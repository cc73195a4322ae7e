"""Two keras-hub layers as stock ones, since their own `call` cannot be traced.

Like every opened layer, the result is compared with the original before it is used.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from unitprune.backend import keras_internals, sublayers


def replacement(layer: keras.Layer) -> Callable[..., Any] | None:
    """A function to trace in place of a layer's `call`, if there is one."""
    call = type(layer).call
    known: dict[str, Callable[..., Any]] = {
        "TransformerDecoder.call": _decoder,
        "ViTPatchingAndEmbedding.call": _patches,
    }
    return (
        known.get(call.__qualname__)
        if call.__module__.startswith("keras_hub.")
        else None
    )


def _patches(layer: Any, images: Any) -> Any:
    """ViT's patches, class token and positions. Its own config cannot be loaded."""
    ops, width = keras.ops, layer.hidden_dim
    x = layer.patch_embedding(images)
    if layer.data_format == "channels_first":
        x = ops.transpose(x, (0, 2, 3, 1))
    x = keras.layers.Reshape((-1, width), dtype=layer.dtype_policy)(x)
    ones = ops.ones_like(images[:, :1, :1, 0])
    if layer.use_class_token:
        token = keras.layers.EinsumDense(
            "abc,bcd->abd", (1, width), dtype=layer.dtype_policy, name="class_token"
        )
        token.build(ones.shape)
        keras_internals.replace_variable(token, token.kernel, layer.class_token)
        x = ops.concatenate([token(ones), x], axis=1)
    positions = ops.cast(ones[:, 0], "int32") * np.arange(x.shape[1], dtype="int32")
    return x + layer.position_embedding(positions)


def _decoder(
    layer: Any, x: Any, decoder_padding_mask: Any = None, training: Any = None
) -> Any:
    """Causal self-attention and an MLP, with no cache and no encoder."""
    part = {each.name: each for each in sublayers.sublayers(layer)}
    attention = keras_internals.as_base_class(
        part["self_attention"], keras.layers.MultiHeadAttention
    )
    mask = decoder_padding_mask
    if mask is not None:
        mask = keras.ops.cast(keras.ops.expand_dims(mask, 1), "bool")

    def attend(x: Any) -> Any:
        return attention(x, x, attention_mask=mask, use_causal_mask=True)

    def feed_forward(x: Any) -> Any:
        return part["feedforward_output_dense"](
            part["feedforward_intermediate_dense"](x)
        )

    for name, branch in (("self_attention", attend), ("feedforward", feed_forward)):
        norm, dropout = part[f"{name}_layer_norm"], part[f"{name}_dropout"]
        if layer.normalize_first:
            x = x + dropout(branch(norm(x)))
        else:
            x = norm(x + dropout(branch(x)))
    return x
