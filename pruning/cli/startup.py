"""Starts Keras for a command: quietly, and with TensorFlow's fastest CPU kernels."""

import contextlib
import gc
import importlib
import os
import pathlib
import platform
import sys
from collections.abc import Iterator, Sequence

from unitprune.experiments.common import onednn
from unitprune.utils.lazy_tensorflow import tf


def choose_kernels(outdir: str | None = None) -> None:
    """Unless the user has chosen: the kernels of the run in `outdir`, or the fastest.

    It must come before TensorFlow's import.
    """
    earlier = None if outdir is None else onednn.recorded(outdir)
    if earlier is not None:
        os.environ.setdefault(onednn.VARIABLE, str(int(earlier)))
    elif platform.machine().lower() in ("x86_64", "amd64"):
        # TensorFlow leaves oneDNN off on processors with only AVX2, where it helps too.
        os.environ.setdefault(onednn.VARIABLE, "1")


def choose_tensorflow() -> None:
    """Makes TensorFlow the backend. It must come before Keras's import."""
    os.environ["KERAS_BACKEND"] = "tensorflow"


def start_tensorflow(imports: Sequence[str], outdir: str | None = None) -> None:
    """`start_keras`, for the commands that run only on TensorFlow."""
    choose_tensorflow()
    start_keras(imports, outdir)


def start_keras(imports: Sequence[str], outdir: str | None = None) -> None:
    """Imports Keras on the user's backend, and then the user's modules.

    Set TF_CPP_MIN_LOG_LEVEL=0 to see what TensorFlow has to say.

    Args:
        imports: Names of modules, or paths of .py files.
        outdir: The folder of a run whose kernels must be used again.
    """
    choose_kernels(outdir)
    # Idle threads of NumPy and SciPy sleep at once, and leave the cores to Keras.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # The import makes a million objects that live to the end. Searching them for
    # garbage, again and again and once more at exit, takes over a second.
    gc.disable()
    # Keras imports these if it can, for extras that no command uses: half a second.
    hidden = [name for name in ("matplotlib", "sklearn") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        with quietly():
            if importlib.import_module("keras").backend.backend() == "tensorflow":
                tf.config.list_physical_devices()
    finally:
        for name in hidden:
            del sys.modules[name]
        gc.freeze()
        gc.enable()
    for name in imports:
        _import(name)


def _import(name: str) -> None:
    """Imports a .py file, or a module that is installed or in the working folder."""
    path = pathlib.Path(name).expanduser()
    folder, module = (path.parent, path.stem) if path.suffix == ".py" else (".", name)
    sys.path.insert(0, os.path.abspath(folder))
    try:
        importlib.import_module(module)
    except Exception as error:  # A user's module can raise anything.
        raise ValueError(
            f"Cannot import {name}: {type(error).__name__}: {error}. Give a .py file, "
            "or a module that is installed or in the working folder."
        ) from error


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Drops what native code writes to standard error whatever the log level."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        if os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "0":
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        sys.stderr.flush()
        os.dup2(saved, 2)
        os.close(saved)
