"""Methods that are looked up by name: scorers, repairs and allocations."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import gin

from unitprune.utils import checks

Method = TypeVar("Method")
Function = TypeVar("Function", bound=Callable[..., Any])

# The modules that have registered anything, which another process must import too.
MODULES: set[str] = set()


class Registry(dict[str, Method], Generic[Method]):
    """One kind of method, by name.

    Args:
        kind: What messages call a method, such as "scorer".
    """

    def __init__(self, kind: str) -> None:
        super().__init__()
        self._kind, self._modules = kind, dict[str, str]()

    def register(
        self, function: Function, make: Callable[[Function], Method]
    ) -> Function:
        """Makes a function configurable by gin, and adds the method made from that."""
        name, module = function.__name__, function.__module__
        if not name.isidentifier():
            raise ValueError(f"A {self._kind} needs a name. Write it with `def`.")
        home = self._modules.get(name, "unitprune" if name in self else module)
        if home != module:
            raise ValueError(
                f"{home} already has a {self._kind} {name!r}. Rename this one."
            )
        # A notebook cell that runs again registers its function again.
        with gin.unlock_config(), gin.config.interactive_mode():
            configurable = gin.configurable(function)
        self[name], self._modules[name] = make(configurable), module
        MODULES.add(module)
        return configurable

    def name_of(self, method: Any) -> str:
        """The name of a registered method, which is given by name or as a function."""
        name = getattr(method, "__name__", method)

        if callable(method) and self._modules.get(name) != method.__module__:
            raise ValueError(
                f"Register the {self._kind} {name!r} first, with "
                f"`@unitprune.register_{self._kind}`."
            )
        if not isinstance(name, str) or name not in self:
            raise ValueError(checks.unknown(self._kind, name, self))
        return name
