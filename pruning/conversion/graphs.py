"""Runs Keras's exporter on a form of the model that other formats can hold."""

import contextlib
import functools
import inspect
import io
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from unitprune.backend import keras_internals, sublayers
from unitprune.backend.tensors import Tensor
from unitprune.graph.execution import depthwise
from unitprune.graph.groups.structure import Structure
from unitprune.graph.surgery import rebuild, shrink
from unitprune.inputs.examples import Chunk
from unitprune.inputs.signature import graph_ends, has_graph
from unitprune.utils.lazy_tensorflow import tf


def exportable(
    structure: Structure, in_float32: bool, copies: bool = False
) -> Structure:
    """The model, or a copy of it, as a graph that an exporter takes as it is.

    Args:
        structure: The model's structure.
        in_float32: Whether the format lacks operations in 16 bits.
        copies: Whether it must be a copy, which the caller may change.
    """
    if not has_graph(structure.model):
        structure = shrink.copy(structure)
    model, nodes = structure.model, structure.network.nodes
    # Keras 3.15 stores a random layer's `training=True` in the graph, and 3.16 obeys.
    stores_training = any(node.arguments[1].get("training") for node in nodes)
    widens = in_float32 and any(
        "float16" in layer.compute_dtype for _, layer in sublayers.walk(model)
    )
    if stores_training or widens or copies:
        return rebuild.rebuild(
            structure, at_inference=True, in_float32=widens
        ).structure
    return structure


def input_names(structure: Structure) -> list[str]:
    """The inputs' names in a file, where TensorFlow allows only some characters."""
    names: list[str] = []
    model, layers = structure.model, structure.network.root.declared
    for each in keras.tree.flatten(
        graph_ends(model)[0] if has_graph(model) else layers
    ):
        name = re.sub(r"[^A-Za-z0-9_]", "_", each.name)
        name = name if name[0].isalpha() else f"input_{name}"
        while name.lower() in map(str.lower, names):
            name += "_"
        names.append(name)
    return names


def batch_at(sample: Chunk, start: int, size: int) -> list[np.ndarray]:
    """A whole batch of inputs. Past the sample's end, it goes on from its start."""
    return sample.take(np.arange(start, start + size) % sample.size).inputs


def write(
    structure: Structure,
    names: Sequence[str],
    path: os.PathLike[str] | str,
    keras_format: str,
    sample: Chunk,
    batch_size: int | None,
    fixes_sizes: bool = False,
) -> None:
    """Runs `Model.export`.

    Args:
        structure: From `exportable`.
        names: From `input_names`, for the model that it is a copy of.
        path: What to write.
        keras_format: The format's name in `Model.export`.
        sample: Some examples.
        batch_size: The only one that the file takes. None leaves it as in the model.
        fixes_sizes: Whether other sizes that the model leaves open are the sample's.
    """
    model = _at_inference(structure.model)
    declared = graph_ends(model)[0]
    inputs = keras.tree.flatten(declared), sample.inputs, names
    specs = [
        tf.TensorSpec(
            (batch_size or x.shape[0], *(values if fixes_sizes else x).shape[1:]),
            x.dtype,
            name,
        )
        for x, values, name in zip(*inputs, strict=True)
    ]
    signature = [keras.tree.pack_sequence_as(declared, specs)]
    if keras_format == "onnx":  # It needs a model that has been called.
        with keras.StatelessScope():  # Its states stay as they are.
            batch = batch_at(sample, 0, specs[0].shape[0] or 1)
            model(keras.tree.pack_sequence_as(declared, batch))
    with contextlib.redirect_stdout(io.StringIO()):
        model.export(str(path), keras_format, verbose=False, input_signature=signature)


@contextlib.contextmanager
def plain_convolutions(model: keras.Model) -> Iterator[None]:
    """Within it, no convolution is an XLA call, as Keras makes of the unusual ones."""
    with contextlib.ExitStack() as undo:
        for _, layer in sublayers.walk(model):
            if hasattr(layer, "convolution_op") and (
                layer.groups > 1 or layer.data_format == "channels_first"
            ):
                plain = depthwise.faster_op(layer) or functools.partial(_plain, layer)
                undo.enter_context(keras_internals.patch(layer, convolution_op=plain))
        yield


def _plain(layer: Any, x: Tensor, kernel: Tensor) -> Tensor:
    """A convolution for each group with the channels last, which every runtime has."""
    axis = -1 if layer.data_format == "channels_last" else 1
    padding = "valid" if layer.padding == "causal" else layer.padding
    settings = list(layer.strides), padding, "channels_last", layer.dilation_rate
    parts = (
        keras.ops.split(each, layer.groups, -1) if layer.groups > 1 else [each]
        for each in (keras.ops.moveaxis(x, axis, -1), kernel)
    )
    products = [
        keras.ops.conv(x, part, *settings) for x, part in zip(*parts, strict=True)
    ]
    return keras.ops.moveaxis(keras.ops.concatenate(products, -1), -1, axis)


def _at_inference(model: keras.Model) -> keras.Model:
    """A model that runs in inference mode even if it is not told to.

    The exporters pass no `training`, and Keras's random layers then augment.
    """
    calls = (
        inspect.signature(layer.call).parameters for _, layer in sublayers.walk(model)
    )
    if not any(
        "training" in each and each["training"].default is True for each in calls
    ):
        return model
    inputs = keras.tree.map_structure(
        lambda x: keras.Input(batch_shape=x.shape, dtype=x.dtype, name=x.name),
        graph_ends(model)[0],
    )
    return keras.Model(
        inputs, model(inputs, training=False), name=f"{model.name}_export"
    )


def in_output_order(names: Sequence[str]) -> list[str]:
    """A signature's outputs in Keras's flat order: by number, or as sorted keys."""
    numbered = [f"output_{index}" for index in range(len(names))]
    return numbered if set(names) == set(numbered) else sorted(names)
