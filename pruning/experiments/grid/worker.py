"""Carries a function to another process, with the gin config and the code it needs.

Keras is not imported until a job arrives, so that the kernels can be chosen first.
"""

import dataclasses
import importlib
import inspect
import io
import os
import pickle
import sys
import threading
import uuid
from collections.abc import Callable
from typing import Any

import cloudpickle
import gin

from unitprune.experiments.common import onednn
from unitprune.utils import checks, gin_references

# A cell seeds the process's random states, so threads take turns.
_ONE_AT_A_TIME = threading.Lock()
_PROCESS = uuid.uuid4().hex
_opened: dict[str, Callable[[Any], Any]] = {}


@dataclasses.dataclass(frozen=True)
class Parcel:
    """A pickled function, with the state of the process that sent it.

    Attributes:
        key: Is the same for all its copies.
        sender: Tells that process from others.
        onednn: Whether it uses oneDNN's kernels.
        paths: Its `sys.path`.
        modules: Those that have registered its methods and layers.
        config: Its gin config.
        content: The pickle.
    """

    key: str
    sender: str
    onednn: bool
    paths: list[str]
    modules: list[str]
    config: str
    content: bytes

    @classmethod
    def of(cls, function: Callable[[Any], Any]) -> "Parcel":
        """Packs a function, in the process that has its config."""
        _Pickler(content := io.BytesIO()).dump(function)
        paths = list(map(os.path.abspath, sys.path))
        state = onednn.in_use(), paths, _modules(), gin.config_str()
        return cls(uuid.uuid4().hex, _PROCESS, *state, content.getvalue())

    def open(self) -> Callable[[Any], Any]:
        """Makes this process like the sender's, and returns the function."""
        if self.sender != _PROCESS:
            os.environ.setdefault(onednn.VARIABLE, str(int(self.onednn)))
            os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
            os.environ["KERAS_BACKEND"] = "tensorflow"
            sys.path += [path for path in self.paths if path not in sys.path]
            gin.clear_config()
            for name in self.modules:
                _import(name)
            # The sender may have bindings for experiments that no cell needs.
            gin.parse_config(self.config, skip_unknown=True)
        function: Callable[[Any], Any] = pickle.loads(self.content)
        return function


def run(parcel: Parcel, job: Any) -> Any:
    """What a worker is asked to do."""
    with _ONE_AT_A_TIME:
        if parcel.key not in _opened:
            _opened.clear()
            _opened[parcel.key] = parcel.open()
        return _opened[parcel.key](job)


def _modules() -> list[str]:
    """The modules whose import registers a method, a rule or a layer."""
    import keras

    from unitprune.utils import registries

    layers = keras.saving.get_custom_objects().values()
    names = {*registries.MODULES, *(each.__module__ for each in layers)}
    return ["unitprune.experiments.compare", *sorted(names - {"__main__"})]


def _import(name: str) -> None:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        # A notebook's or a test's module. What needs it fails with its own message.
        if not name.startswith(error.name or ""):
            raise


class _Pickler(cloudpickle.Pickler):
    """Sends a function that gin configures by its name, since its wrapper is gin's."""

    def reducer_override(self, thing: Any) -> Any:
        if inspect.isfunction(thing):
            scopes, function = gin_references.without_gin(thing)
            if function is not thing:
                return _configurable, (function.__module__, function.__name__, scopes)
        return super().reducer_override(thing)


def _configurable(module: str, name: str, scopes: list[str]) -> Any:
    is_script = module == "__main__"  # Another process knows it by another name.
    if not is_script:
        _import(module)
    selector = name if is_script else f"{module}.{name}"
    try:
        return gin.get_configurable("/".join([*scopes, selector]))
    except ValueError as error:
        raise ValueError(
            f"A worker cannot find {name!r}: {checks.cause(error)} Put it in a module "
            "that the workers can import."
        ) from error
