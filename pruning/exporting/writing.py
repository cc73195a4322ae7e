"""Runs Keras's and TensorFlow's exporters."""

import contextlib
import inspect
import io
import pathlib
import tempfile
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from unitprune.backend import litert, sublayers
from unitprune.exporting.formats import Format
from unitprune.graph.groups.structure import Structure
from unitprune.graph.surgery import rebuild, shrink
from unitprune.inputs.examples import Chunk
from unitprune.inputs.signature import graph_ends, has_graph


def write(
    model: keras.Model, path: pathlib.Path, kind: Format, sample: Chunk, int8: bool
) -> list[str]:
    """Runs the exporter, and returns the names of the inputs."""
    declared = graph_ends(model)[0]
    specs = [
        tf.TensorSpec(
            (x.shape[0], *values.shape[1:]) if kind.suffix == ".tflite" else x.shape,
            x.dtype,
            x.name,
        )
        for x, values in zip(keras.tree.flatten(declared), sample.inputs, strict=True)
    ]
    names = [spec.name for spec in specs]
    signature = [keras.tree.pack_sequence_as(declared, specs)]
    batch_size = specs[0].shape[0] or 1

    def batch_at(start: int) -> list[np.ndarray]:
        return sample.take(np.arange(start, start + batch_size) % sample.size).inputs

    # The ONNX exporter needs a model that has been called. Its states stay as they are.
    with keras.StatelessScope():
        model(keras.tree.pack_sequence_as(declared, batch_at(0)))

    def representative() -> Iterator[dict[str, np.ndarray]]:
        for start in range(0, sample.size, batch_size):
            yield dict(zip(names, batch_at(start), strict=True))

    with (
        contextlib.redirect_stdout(io.StringIO()),
        tempfile.TemporaryDirectory() as folder,
    ):
        if kind.keras_name != "litert":
            model.export(
                str(path), kind.keras_name, verbose=False, input_signature=signature
            )
            return names
        model.export(folder, verbose=False, input_signature=signature)
        content = litert.convert(
            folder, ["serving_default"], representative if int8 else None
        )
        path.write_bytes(content)
    return names


def exportable(structure: Structure, kind: Format) -> keras.Model:
    """The model, or a copy of it, as a graph that an exporter takes as it is."""
    if not has_graph(structure.model):
        structure = shrink.copy(structure)
    model, nodes = structure.model, structure.network.nodes
    # Keras 3.15 stores a random layer's `training=True` in the graph, and 3.16 obeys.
    stores_training = any(node.arguments[1].get("training") for node in nodes)
    # LiteRT's own operations do not compute in 16 bits.
    widens = kind.keras_name == "litert" and any(
        "float16" in layer.compute_dtype for _, layer in sublayers.walk(model)
    )
    if stores_training or widens:
        model = rebuild.rebuild(structure, at_inference=True, in_float32=widens).model
    return _at_inference(model)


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
