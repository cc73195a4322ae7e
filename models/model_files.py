"""Reads and writes model files. Reading never runs code from them."""

import contextlib
import pathlib
import zipfile
from collections.abc import Iterator
from typing import Any

import keras

from unitprune import files

SUFFIXES = (".keras", ".h5", ".hdf5")
_KERNEL = ("kernel_initializer", "kernel_regularizer", "kernel_constraint")
# Settings that Keras 2 wrote, that had no effect, and that Keras 3 refuses.
_UNUSED = {
    **{f"DepthwiseConv{rank}D": ("groups", *_KERNEL) for rank in "12"},
    **{f"SeparableConv{rank}D": ("groups", *_KERNEL) for rank in "12"},
    **{f"Conv{rank}DTranspose": ("groups",) for rank in "123"},
    **dict.fromkeys(("SimpleRNN", "GRU", "LSTM"), ("time_major",)),
}


@contextlib.contextmanager
def loading(path: pathlib.Path) -> Iterator[None]:
    """Reports a failure to read a model file with the way out."""
    try:
        yield
    except (
        AttributeError,
        KeyError,
        OSError,
        TypeError,
        ValueError,
        zipfile.BadZipFile,
    ) as error:
        cause = str(error).strip().splitlines()[-1][:400]
        raise ValueError(
            f"Cannot load {path}. It must be a whole model in a .keras or .h5 file, "
            "with no Python lambdas, and any layers of your own must be registered by "
            f"a module that you give as --import. ({cause})"
        ) from error


def load_file(path: pathlib.Path) -> keras.Model:
    """Loads a model file, uncompiled and in safe mode."""
    old = path.suffix.lower() != ".keras"
    with loading(path):
        known = _for_keras_2() if old else None
        return keras.saving.load_model(path, known, compile=False, safe_mode=True)


def _for_keras_2() -> dict[str, Any]:
    def reader(name: str) -> type:
        def from_config(config: dict[str, Any]) -> keras.Layer:
            if config.get("time_major"):
                raise ValueError(f"Keras 3 has no {name} with `time_major`.")
            used = {k: x for k, x in config.items() if k not in _UNUSED[name]}
            return getattr(keras.layers, name).from_config(used)

        return type(name, (), {"from_config": staticmethod(from_config)})

    # Keras 2 stored a registered class under its bare name too.
    registered = {
        k.partition(">")[2]: x for k, x in keras.saving.get_custom_objects().items()
    }
    return {**{name: reader(name) for name in _UNUSED}, **registered}


def save_model(model: keras.Model, path: pathlib.Path) -> None:
    """Writes a .keras file atomically."""
    with files.atomic(path) as scratch:
        model.save(scratch)
