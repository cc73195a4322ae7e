"""The gin-configured experiments behind the commands. Each loads on first use."""

import importlib
from types import ModuleType

_PUBLIC = (
    "amc",
    "compare",
    "demo",
    "eval_layer",
    "global_prune",
    "prune_all_layers",
    "train",
)


def __getattr__(name: str) -> ModuleType:
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
