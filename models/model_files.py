"""Reads and writes model files. Reading never runs code from them."""

import contextlib
import json
import pathlib
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import h5py
import keras
from google.protobuf.message import DecodeError

from unitprune.models import compiling
from unitprune.models.keras2 import files as keras2_files
from unitprune.models.keras2.config import Config, drop_unused, registered
from unitprune.utils import files, lazy_tensorflow

SUFFIXES = (".keras", ".h5", ".hdf5")
_LONGEST_CAUSE = 400
_FROM_KERAS_2 = (
    "It is a Keras 2 file. To convert it, load it with tf_keras (pip install tf_keras) "
    "and run `np.savez('weights.npz', *old.get_weights())`. Build the same model with "
    "Keras 3, and run `new.set_weights(list(np.load('weights.npz').values()))` and "
    "`new.save('model.keras')`."
)
_FROM_KERAS_3 = (
    "It must have no Python lambdas, and any layers of your own must be registered by "
    "a module that you give as --import."
)
_WRONG_COMPILE = "Its loss and metrics do not fit. Compile and save it anew."
_WHOLE = "It must be a whole model, as `model.save` writes it to a .keras or .h5 file."


class _Saved(NamedTuple):
    """How to load a model, its arguments of `compile`, and who wrote it."""

    load: Callable[[], keras.Model]
    compile_config: Config | None
    keras_2: bool


@contextlib.contextmanager
def loading(path: pathlib.Path, way_out: str = _WHOLE) -> Iterator[None]:
    """Reports a failure to read a model file with its cause and the way out."""
    try:
        yield
    except (
        AttributeError,
        DecodeError,
        ImportError,
        LookupError,
        NotImplementedError,
        OSError,
        TypeError,
        ValueError,
        *lazy_tensorflow.errors("OpError"),
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise ValueError(f"Cannot load {path}: {_cause(error)}. {way_out}") from error


def _cause(error: BaseException) -> str:
    """An error's own words. Keras wraps them in the configs of the layers around."""
    text = re.sub(r"\x1b\[\d+m", "", str(error))  # Colour codes.
    text = text.rpartition("Exception encountered: ")[2]
    text = re.split("Full object config|Arguments received", text)[0]
    return " ".join(text.split())[:_LONGEST_CAUSE].rstrip(".")


def is_model(path: pathlib.Path) -> bool:
    """Whether a path is a SavedModel folder or, whatever its name, a model file."""
    if path.is_dir():
        return (path / files.SAVED_MODEL).is_file()
    return path.is_file() and (h5py.is_hdf5(path) or zipfile.is_zipfile(path))


def load_file(path: pathlib.Path, compile: bool = False) -> keras.Model:
    """Loads a model that Keras 3 or Keras 2 saved. Its content tells its format.

    Args:
        path: A .keras or HDF5 file, or a SavedModel folder from Keras 2.
        compile: Whether the model gets the loss and metrics that it has there.
    """
    if path.is_dir():
        saved = _open_saved_model(path)
    else:
        with loading(path):
            saved = _open_hdf5(path) if h5py.is_hdf5(path) else _open_archive(path)
    with loading(path, _FROM_KERAS_2 if saved.keras_2 else _FROM_KERAS_3):
        model = saved.load()
    if compile and saved.compile_config:
        with loading(path, _WRONG_COMPILE):
            compiling.restore(model, saved.compile_config, saved.keras_2, path)
    return model


def _open_saved_model(path: pathlib.Path) -> _Saved:
    with loading(path):
        metadata = keras2_files.saved_model_metadata(path)
    if metadata is None:
        raise ValueError(
            f"{path} is a SavedModel with only a TensorFlow graph, and no Keras layers "
            "to prune. Give the model that it was exported from, saved with "
            "`model.save('model.keras')`."
        )
    return _Saved(
        lambda: keras2_files.load_saved_model(path, metadata),
        metadata.get("training_config"),
        keras_2=True,
    )


def _open_hdf5(path: pathlib.Path) -> _Saved:
    with h5py.File(path) as file:
        stored = dict(file.attrs)
    if "model_config" not in stored:
        raise ValueError("It holds no architecture, as if `save_weights` wrote it.")
    texts = {k: x.decode() if isinstance(x, bytes) else x for k, x in stored.items()}
    config = texts["model_config"]
    keras_2 = not texts.get("keras_version", "").startswith("3")
    compile_config = json.loads(texts.get("training_config", "null"))
    if keras_2 and "__keras_tensor__" not in config:
        return _Saved(lambda: keras2_files.load_hdf5(path), compile_config, True)

    def load() -> keras.Model:
        used = json.loads(config, object_hook=drop_unused)
        with _scratch("model.h5") as copy:  # Keras goes by the suffix.
            shutil.copyfile(path, copy)
            with h5py.File(copy, "r+") as file:
                file.attrs["model_config"] = json.dumps(used)
            return _load_with_keras(copy, registered())

    return _Saved(load, compile_config, keras_2)


def _open_archive(path: pathlib.Path) -> _Saved:
    with zipfile.ZipFile(path) as archive:
        version = json.loads(archive.read("metadata.json")).get("keras_version", "3")
        text = archive.read("config.json")
    config = json.loads(text)
    compile_config = config.get("compile_config")
    if version.startswith("2") and b"__keras_tensor__" not in text:
        return _Saved(lambda: keras2_files.load_archive(path), compile_config, True)

    def load() -> keras.Model:
        uncompiled = json.loads(text, object_hook=_uncompiled)
        if uncompiled["config"] == config["config"] and path.suffix == ".keras":
            return _load_with_keras(path)
        # Keras goes by the suffix, and compiles nested models even if told not to.
        with _scratch("model.keras") as copy:
            with zipfile.ZipFile(path) as source, zipfile.ZipFile(copy, "w") as target:
                target.writestr("config.json", json.dumps(uncompiled))
                for name in set(source.namelist()) - {"config.json"}:
                    target.writestr(name, source.read(name))
            return _load_with_keras(copy)

    return _Saved(load, compile_config, version.startswith("2"))


def _uncompiled(entry: Config) -> Config:
    return {k: x for k, x in entry.items() if k != "compile_config" or not x}


@contextlib.contextmanager
def _scratch(name: str) -> Iterator[pathlib.Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield pathlib.Path(folder, name)


def _load_with_keras(path: pathlib.Path, known: Config | None = None) -> keras.Model:
    return keras.saving.load_model(path, known, compile=False, safe_mode=True)


def save_model(model: keras.Model, path: pathlib.Path) -> None:
    """Writes a .keras file atomically."""
    with files.atomic(path) as scratch:
        model.save(scratch)
