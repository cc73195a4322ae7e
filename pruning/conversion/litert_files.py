"""LiteRT files, in float or in int8, and how to run one as Keras would its model."""

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence

import keras
import numpy as np

from unitprune.backend import keras_internals, litert, sublayers
from unitprune.conversion import (
    bias_correction,
    equalization,
    flatbuffer,
    graphs,
    input_norms,
)
from unitprune.conversion.input_norms import Normalization
from unitprune.conversion.settings import Settings
from unitprune.graph.groups.structure import Structure
from unitprune.inputs.examples import Chunk

# A recurrent layer's loop needs a fixed batch size. Unrolled it takes any, but the file
# and the conversion's time grow with the steps.
_MOST_UNROLLED_STEPS = 64


@dataclasses.dataclass(frozen=True)
class LiteRTFile:
    """A converted model.

    Attributes:
        content: Its bytes.
        batch_size: The only one that it takes, or None.
        normalization: By an input's name, what the caller must do first.
    """

    content: bytes
    batch_size: int | None
    normalization: Mapping[str, Normalization]

    def runner(self) -> Callable[[Mapping[str, np.ndarray]], list[np.ndarray]]:
        """A function from the model's named inputs to its flat outputs."""
        run = litert.interpreter(self.content).get_signature_runner()
        inputs, outputs = run.get_input_details(), run.get_output_details()

        def predict(given: Mapping[str, np.ndarray]) -> list[np.ndarray]:
            fed = {}
            for name, x in given.items():
                x = self.normalization[name](x) if name in self.normalization else x
                fed[name] = litert.quantized(x, inputs[name])
            found = run(**fed)
            order = graphs.in_output_order(list(found))
            return [litert.dequantized(found[name], outputs[name]) for name in order]

        return predict


def convert(structure: Structure, sample: Chunk, settings: Settings) -> LiteRTFile:
    """Converts a model, which is left untouched. For int8, `sample` calibrates."""
    names, norms = graphs.input_names(structure), input_norms.Found()
    structure = graphs.exportable(structure, in_float32=True, copies=settings.int8)
    if settings.int8:
        equalization.equalize(structure, sample)
        bias_correction.correct(structure, sample)
        norms = input_norms.find(structure)
    batch_size = settings.batch_size or structure.network.fixed_batch
    recurrent = _recurrent_layers(structure)
    # The calibrator cannot look into a loop, and a microcontroller has no tensor lists.
    unrolls = settings.int8 or (
        batch_size is None and _most_steps(structure) <= _MOST_UNROLLED_STEPS
    )
    if recurrent and not unrolls:
        batch_size = batch_size or 1
    with contextlib.ExitStack() as undo:
        folder = undo.enter_context(tempfile.TemporaryDirectory())
        undo.enter_context(graphs.plain_convolutions(structure.model))
        for layer in recurrent if unrolls else ():
            undo.enter_context(keras_internals.patch(layer, unroll=True))
        for layer in norms.layers:
            undo.enter_context(keras_internals.patch(layer, call=_unchanged))
        graphs.write(
            structure, names, folder, "tf_saved_model", sample, batch_size, True
        )
        batches = functools.partial(_batches, sample, names, norms.by_input, batch_size)
        content = litert.convert(
            folder,
            ["serving_default"],
            batches if settings.int8 else None,
            settings.integer_io,
            settings.activation_bits,
        )
    by_name = {names[index]: norm for index, norm in norms.by_input.items()}
    model = flatbuffer.Model(content)
    model.order_ends(names)
    if settings.integer_io:
        model.strip_names()
        return LiteRTFile(model.to_bytes(), batch_size, by_name)
    for name, norm in by_name.items():
        model.normalize_input(name, norm.mean, norm.std)
    return LiteRTFile(model.to_bytes(), batch_size, {})


def _unchanged(inputs: object) -> object:
    return keras.ops.cast(inputs, "float32")


def _recurrent_layers(structure: Structure) -> list[keras.Layer]:
    layers = (layer for _, layer in sublayers.walk(structure.model))
    return [x for x in layers if isinstance(x, keras.layers.RNN) and not x.unroll]


def _most_steps(structure: Structure) -> int:
    """The longest sequence that a layer with a recurrent one inside it reads."""
    network, found = structure.network, 0
    for node in network.nodes:
        if isinstance(node.layer, keras.Layer) and any(
            isinstance(layer, keras.layers.RNN)
            for _, layer in sublayers.walk(node.layer)
        ):
            shapes = (network.specs[tensor].shape for tensor in node.inputs)
            found = max([found, *(shape[1] or 0 for shape in shapes if len(shape) > 2)])
    return found


def _batches(
    sample: Chunk,
    names: Sequence[str],
    norms: Mapping[int, Normalization],
    batch_size: int | None,
) -> Iterator[dict[str, np.ndarray]]:
    for start in range(0, sample.size, batch_size or 1):
        inputs = enumerate(graphs.batch_at(sample, start, batch_size or 1))
        yield {names[i]: norms[i](x) if i in norms else x for i, x in inputs}
