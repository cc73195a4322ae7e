"""Attributes of a package that are imported on first use."""

import importlib
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any


def attributes(
    package: str, modules: Mapping[str, str] | None = None
) -> Callable[[str], Any]:
    """A package's `__getattr__`, which imports its public submodules.

    Args:
        package: The package's `__name__`.
        modules: Further names, each with the submodule that defines it.
    """

    def attribute(name: str) -> Any:
        if modules and name in modules:
            return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)
        is_public = name.isidentifier() and not name.startswith("_")
        if is_public and importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return attribute
