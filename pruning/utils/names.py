"""How a name that a user gives finds a layer or a weight in a nested model."""

import collections
import re
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

from unitprune.utils import checks

Item = TypeVar("Item")


class Names(Generic[Item]):
    """Looks items up by a whole path, such as `block/conv`, or by its end, `conv`.

    A whole path always wins. An end that different items share is refused.

    Args:
        kind: What messages call an item.
        paths: Whole paths with their items. An item may have several paths, and a
            path several items.
        separators: The characters between the parts of a path.
        identity: What is equal for items that count as one.
    """

    def __init__(
        self,
        kind: str,
        paths: Iterable[tuple[str, Item]],
        separators: str = "/",
        identity: Callable[[Item], Hashable] = id,
    ) -> None:
        self._kind, self._identity = kind, identity
        self._items: dict[str, list[Item]] = collections.defaultdict(list)
        for path, item in paths:
            self._items[path].append(item)
        self._paths_by_end: dict[str, list[str]] = collections.defaultdict(list)
        for path in self._items:
            for separator in re.finditer(f"[{separators}]", path):
                self._paths_by_end[path[separator.end() :]].append(path)

    def _paths(self, name: str) -> list[str]:
        return [name] if name in self._items else self._paths_by_end.get(name, [])

    def is_ambiguous(self, name: str) -> bool:
        """Whether a name is the end of the paths of different items."""
        items = (map(self._identity, self._items[path]) for path in self._paths(name))
        return len(set(map(frozenset, items))) > 1

    def find(self, name: str) -> list[Item]:
        """The items with this name, which may be none. Refuses an ambiguous name."""
        paths = self._paths(name)
        if self.is_ambiguous(name):
            raise ValueError(
                f"Several {self._kind}s are named {name!r}. It could mean "
                f"{checks.listing(sorted(paths))}. Give the whole name of the one "
                "that you want."
            )
        return self._items[paths[0]] if paths else []


def is_inside(path: str, name: str) -> bool:
    """Whether a path leads through a nested model that has this name or path."""
    return f"/{name}/" in f"/{path}"


def listed(names: str | Iterable[str] | None) -> list[str]:
    """One name, several or none, as a list."""
    return [names] if isinstance(names, str) else list(names or ())
