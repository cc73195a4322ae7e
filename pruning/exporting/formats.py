"""The formats of exported models, and how each is loaded and run."""

import importlib.util
import pathlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from unitprune.backend import litert
from unitprune.utils import checks

Runner = Callable[[dict[str, np.ndarray]], Sequence[np.ndarray]]


def _run_litert(path: pathlib.Path) -> Runner:
    runner = litert.interpreter(path.read_bytes()).get_signature_runner()
    return lambda inputs: list(runner(**inputs).values())


def _run_onnx(path: pathlib.Path) -> Runner:
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return lambda inputs: session.run(None, inputs)


def _run_saved_model(path: pathlib.Path) -> Runner:
    loaded = tf.saved_model.load(path)
    return lambda inputs: [
        x.numpy() for x in loaded.signatures["serving_default"](**inputs).values()
    ]


class Format(NamedTuple):
    """A kind of exported model.

    Attributes:
        keras_name: Its name in `Model.export`.
        suffix: That of its files. A folder has none.
        packages: What must be installed for it.
        load: Opens a file, as a function from named inputs to outputs.
    """

    keras_name: str
    suffix: str
    packages: tuple[str, ...]
    load: Callable[[pathlib.Path], Runner]


FORMATS = {
    "litert": Format("litert", ".tflite", ("ai_edge_litert",), _run_litert),
    "onnx": Format("onnx", ".onnx", ("tf2onnx", "onnxruntime"), _run_onnx),
    "saved_model": Format("tf_saved_model", "", (), _run_saved_model),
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
