"""Layers that turn raw values into features: their adapted state, and their shapes."""

import tempfile
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from unitprune.backend import sublayers

_LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup)
# Texts of any length are taken to be as long as the longest of this many.
TEXT_EXAMPLES = 32
# Stands for the data where there is none, so that sequences get a likely length.
_SOME_TEXT = np.array([" ".join(["word"] * 32)], object)


def _adapted(layer: keras.Layer) -> list[Any]:
    """The layers in a layer that have state outside their weights."""
    return [
        each
        for _, each in sublayers.walk(layer)
        if isinstance(each, (*_LOOKUPS, keras.layers.Discretization))
        or (hasattr(each, "save_assets") and not sublayers.is_stock(type(each)))
    ]


def transfer(old: keras.Layer, new: keras.Layer) -> None:
    """Gives a layer made from a config the original's vocabularies and bins.

    Raises:
        ValueError: The new layer lacks some of the original's sublayers.
    """
    for source, target in zip(_adapted(old), _adapted(new), strict=True):
        if source is target:
            continue
        if isinstance(source, keras.layers.Discretization):
            target.bin_boundaries = source.bin_boundaries
        elif isinstance(source, _LOOKUPS):
            _transfer_lookup(source, target)
        else:
            with tempfile.TemporaryDirectory() as folder:
                source.save_assets(folder)
                target.load_assets(folder)


def _transfer_lookup(source: Any, target: Any) -> None:
    vocabulary, stored = source.get_vocabulary(), dict[str, np.ndarray]()
    source.save_own_variables(stored)
    # With `pad_to_max_tokens`, there are more weights than tokens.
    weights = stored["idf_weights"][: len(vocabulary)] if stored else None
    target.set_vocabulary(vocabulary, weights)


def is_text(x: np.ndarray) -> bool:
    """Whether an input's values are strings."""
    return x.size > 0 and isinstance(x.flat[0], str | bytes)


def some_texts(inputs: Sequence[np.ndarray]) -> np.ndarray:
    """The texts of the input that has the longest ones, or else a made-up text.

    A single example says too little: it may be shorter than a convolution's window.
    """
    texts = (x for x in inputs if is_text(x) and len(x) > 1)
    found = [x.astype(object).ravel() for x in texts]
    return max(found, key=lambda x: max(map(len, x)), default=_SOME_TEXT)


def has_open_length(layer: Any) -> bool:
    """Whether a layer pads its tokens to the longest text of each batch."""
    if not isinstance(layer, keras.layers.TextVectorization):
        return False
    return None in layer.compute_output_shape((1,))


def true_spec(
    layer: keras.layers.TextVectorization, x: keras.KerasTensor, texts: np.ndarray
) -> keras.KerasTensor:
    """What the layer gives for an input like `x`, with the length of these texts.

    Keras's own spec keeps the last axis of a [batch, 1] input, which the layer drops.
    """
    example = layer(np.resize(texts, (len(texts), *x.shape[1:])))
    dtype = layer.compute_output_spec(x).dtype
    return keras.KerasTensor((x.shape[0], *example.shape[1:]), dtype)
