"""Digests of what a result was made from, so that a stale one is never reused."""

import functools
import inspect
import json
import pathlib
import sysconfig
import types
from collections.abc import Callable, Iterator
from typing import Any

import gin
import keras
import numpy as np

from unitprune.graph.execution.network import Network
from unitprune.graph.execution.nodes import Ref
from unitprune.methods.scoring import scorers
from unitprune.methods.statistics.cache import Statistics
from unitprune.utils import files, gin_references

_LIBRARIES = tuple(
    sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")
)
_GATE_GRADIENT_OF_0_1_0 = "eb77055eb184c7c7ee74"


def architecture(network: Network) -> str:
    """A digest of the operations, their settings and their wiring, but no names."""

    def describe(node: Any) -> Any:
        config = node.op.get_config()
        # New versions of Keras add settings whose default is None.
        settings = {k: v for k, v in config.items() if k != "name" and v is not None}
        return plain([type(node.op).__name__, settings, node.arguments])

    return files.digest(map(describe, network.nodes))


def weights(model: keras.Model) -> str:
    """A digest of a model's weights."""
    return files.digest(map(keras.ops.convert_to_numpy, model.weights))


def plain(value: Any) -> Any:
    """A value as JSON would give it back, so that it compares with a stored one."""

    def encode(other: Any) -> Any:
        if isinstance(other, Ref):
            return {"tensor": other.tensor}
        if isinstance(other, slice):
            return repr(other)
        if isinstance(other, set | frozenset):
            return sorted(map(repr, other))
        if hasattr(other, "__array__") and not inspect.isclass(other):
            return np.asarray(other).tolist()
        return getattr(other, "__name__", type(other).__name__)

    return json.loads(json.dumps(value, default=encode, skipkeys=True))


def training_settings(loss: Any = None, regularizer: Any = None) -> dict[str, Any]:
    """What identifies a loss and a regulariser, where a run has them."""
    found: dict[str, Any] = {}
    if isinstance(loss, keras.Loss):
        found["loss"] = plain({**loss.get_config(), "name": type(loss).__name__})
    elif loss is not None:
        found["loss"] = plain(loss)
    if loss is not None and _is_users(inspect.unwrap(loss)):
        found["the loss's code"] = code(loss)
    if regularizer is not None:
        found["regularizer"] = plain(
            [regularizer, regularizer.strength, regularizer.exclude]
        )
    return found


def code(function: Callable[..., Any]) -> str:
    """A digest of a function, the user's code that it calls, and its settings."""
    return files.digest(_code(function, set(), root=True))


def upgraded_code(stored: str, statistics: Callable[[], Statistics]) -> str:
    """A stored scorer's digest, or today's if that scorer still gives the same scores.

    0.1.0 put the gate of `gate_gradient` after the nonlinearity. In a plain network of
    ReLUs that makes no difference, so such results can go on.
    """
    if stored != _GATE_GRADIENT_OF_0_1_0:
        return stored
    found = statistics()
    is_same = all(
        np.allclose(new, found.taylor[group].squared_rs, 1e-3, 1e-6 * new.max())
        for group, new in found.gate_gradients.items()
    )
    return code(scorers.gate_gradient) if is_same else stored


def _code(thing: Any, seen: set[int], root: bool = False) -> Iterator[Any]:
    if id(thing) in seen:
        return
    if isinstance(thing, functools.partial):
        yield plain([thing.args, thing.keywords])
        yield from _code(thing.func, seen, root)
    elif inspect.isfunction(thing):
        seen.add(id(thing))
        if scopes := gin_references.without_gin(thing)[0]:
            with gin.config_scope(scopes):
                parts = list(_code(thing.__wrapped__, seen, root))  # type: ignore[attr-defined]
            yield from parts
        else:
            yield from _function_code(thing, seen, root)
    elif inspect.ismodule(thing) or inspect.isclass(thing):
        seen.add(id(thing))
        if _is_users(thing):
            for name, member in list(vars(thing).items()):
                if not name.startswith("__") or name == "__call__":
                    yield from _code(member, seen)
    elif callable(thing):
        seen.add(id(thing))
        if _is_users(type(thing)):
            yield plain(getattr(thing, "__dict__", None))
            yield from _code(type(thing), seen)
    else:
        yield plain(thing)


def _function_code(wrapper: Any, seen: set[int], root: bool) -> Iterator[Any]:
    function = inspect.unwrap(wrapper)
    if not root and not _is_users(function):
        return
    try:
        yield plain(gin.get_bindings(wrapper))
    except ValueError:
        yield {}  # It is not registered with gin.
    yield plain([function.__defaults__, function.__kwdefaults__])
    try:
        yield inspect.getsource(function)
    except OSError:
        # Typed at a prompt, so there is no source.
        code = function.__code__
        yield from (code.co_code, plain([code.co_consts, code.co_names]))
    for cell in function.__closure__ or ():
        yield from _code(cell.cell_contents, seen)
    for name in _names(function.__code__):
        if name in function.__globals__:
            yield from _code(function.__globals__[name], seen)


def _names(code: types.CodeType) -> list[str]:
    inner = (c for c in code.co_consts if isinstance(c, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def _is_users(thing: Any) -> bool:
    """Whether some code is from neither a library nor this package."""
    module = inspect.getmodule(thing)
    if module is None or module.__name__ == "__main__":
        return True
    file = getattr(module, "__file__", None)
    if file is None or module.__name__.partition(".")[0] == "unitprune":
        return False
    return not any(pathlib.Path(file).is_relative_to(folder) for folder in _LIBRARIES)
