"""The formats of exported models, and how each is written and run."""

import importlib.util
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from unitprune.conversion import graphs, onnx_files
from unitprune.conversion.input_norms import Normalization
from unitprune.conversion.settings import Settings
from unitprune.graph.groups.structure import Structure
from unitprune.inputs.examples import Chunk
from unitprune.utils import checks


class Written(NamedTuple):
    """A file that has been written.

    Attributes:
        run: From the model's inputs by name to its outputs, in Keras's flat order.
        batch_size: The only one that it takes, or None.
        normalization: By an input's name, what the file leaves to its caller.
    """

    run: Callable[[Mapping[str, np.ndarray]], Sequence[np.ndarray]]
    batch_size: int | None
    normalization: Mapping[str, Normalization]


def _litert(
    structure: Structure, path: pathlib.Path, sample: Chunk, settings: Settings
) -> Written:
    from unitprune.conversion import litert_files  # It needs an optional package.

    file = litert_files.convert(structure, sample, settings)
    path.write_bytes(file.content)
    return Written(file.runner(), file.batch_size, file.normalization)


def _onnx(
    structure: Structure, path: pathlib.Path, sample: Chunk, settings: Settings
) -> Written:
    import onnxruntime

    onnx_files.write(structure, path, sample, settings.batch_size)
    try:
        session = onnxruntime.InferenceSession(path)
    except Exception as error:  # Its error classes share no base.
        raise onnx_files.refusal(checks.cause(error)) from error
    return Written(lambda inputs: session.run(None, inputs), settings.batch_size, {})


def _saved_model(
    structure: Structure, path: pathlib.Path, sample: Chunk, settings: Settings
) -> Written:
    names = graphs.input_names(structure)
    structure = graphs.exportable(structure, in_float32=False)
    graphs.write(structure, names, path, "tf_saved_model", sample, settings.batch_size)
    loaded = tf.saved_model.load(path)

    def run(inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        found = loaded.signatures["serving_default"](**inputs)
        return [found[name].numpy() for name in graphs.in_output_order(list(found))]

    return Written(run, settings.batch_size, {})


class Format(NamedTuple):
    """A kind of exported model.

    Attributes:
        suffix: That of its files. A folder has none.
        packages: What must be installed for it.
        write: Writes a model to a path, and opens that.
    """

    suffix: str
    packages: tuple[str, ...]
    write: Callable[[Structure, pathlib.Path, Chunk, Settings], Written]


FORMATS = {
    "litert": Format(".tflite", ("ai_edge_litert",), _litert),
    "onnx": Format(".onnx", ("tf2onnx", "onnxruntime"), _onnx),
    "saved_model": Format("", (), _saved_model),
}


def choose_format(path: pathlib.Path, name: str | None, int8: bool) -> str:
    """The format for a path, checked. Without a name, the suffix tells."""
    by_suffix = {each.suffix: key for key, each in FORMATS.items()}
    name = name or by_suffix.get(path.suffix.lower())
    if name is None:
        raise ValueError(
            f"Cannot tell the format of {path}. End it in .tflite or .onnx, give a "
            "folder for a SavedModel, or name the format."
        )
    if name not in FORMATS:
        raise ValueError(checks.unknown("format", name, FORMATS))
    if int8 and name != "litert":
        raise ValueError(f"int8 is for LiteRT (.tflite) only, not for {name}.")
    if missing := [
        p for p in FORMATS[name].packages if not importlib.util.find_spec(p)
    ]:
        raise ValueError(
            f"The format {name} needs {' and '.join(missing)}. In unitprune's folder, "
            "run: pip install '.[export]'"
        )
    return name
