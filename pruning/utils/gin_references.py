"""Looks inside the functions that gin hands out."""

import inspect
from typing import Any

import gin


def without_gin(function: Any) -> tuple[list[str], Any]:
    """The scopes of a gin reference such as `@lo/mine`, and the function in it."""
    scopes: list[str] = []
    while getattr(function, "__globals__", None) is vars(gin.config):
        # gin keeps them only in its wrapper's closure. The innermost are in force.
        held = inspect.getclosurevars(function).nonlocals
        scopes, function = held.get("scope_components", scopes), function.__wrapped__
    return list(scopes), function
