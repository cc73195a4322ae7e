"""A recipe's text as plain data that remembers its lines. It runs no code."""

import os
import pathlib
import re
import types
from collections.abc import Hashable, Mapping
from typing import Any

import yaml

from unitprune.utils import files

MAX_BYTES = 2**20
MAX_VALUES = 200_000
MAX_DEPTH = 32
_SUFFIXES = (".yaml", ".yml", ".md")
_FENCE = re.compile(r"^(?:---|\+\+\+)[ \t]*$", re.MULTILINE)
NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?$")
_TAG = "tag:yaml.org,2002:"


class RecipeError(ValueError):
    """A recipe that cannot be used. The message starts with the place."""


class LocatedDict(dict[Any, Any]):
    """A mapping of a recipe, with the lines that error messages name.

    Attributes:
        source: The file.
        line: Where it starts.
        lines: The line of each key.
        tag: The modifier class that it names, or None.
    """

    def __init__(self, source: str, line: int, tag: str | None = None) -> None:
        super().__init__()
        self.source, self.line, self.tag = source, line, tag
        self.lines: dict[Any, int] = {}

    def place(self, key: Any = None) -> str:
        """The file and line of a key, or else of the mapping."""
        return f"{self.source}, line {self.lines.get(key, self.line)}"


class _Loader(yaml.CSafeLoader):
    """Reads numbers as people mean them: 8e-5 is one, 010 is ten, and 2:4 is text."""

    source = "The recipe"
    root: yaml.Node | None = None
    overrides: Mapping[Any, Any] = types.MappingProxyType({})

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        if re.fullmatch(r"[-+]?\d[\d_]{0,17}", value):
            return f"{_TAG}int"
        if NUMBER.match(value):
            return f"{_TAG}float"
        return tag if tag.endswith(("bool", "null", "merge")) else f"{_TAG}str"

    def located_dict(self, node: yaml.Node, tag: str | None = None) -> LocatedDict:
        result = LocatedDict(self.source, node.start_mark.line + 1, tag)
        if isinstance(node, yaml.ScalarNode) and not node.value:
            return result
        if not isinstance(node, yaml.MappingNode):
            raise RecipeError(f"{result.place()}: fields must follow the tag !{tag}.")
        written = {id(key) for key, _ in node.value}
        self.flatten_mapping(node)  # Merged keys come first, and may be overridden.
        seen = set()
        holds_variables = node is self.root or any(
            lists_modifiers(k.value) for k, _ in node.value
        )
        for key_node, value in node.value:
            key, line = self.construct_object(key_node), key_node.start_mark.line + 1
            if tag and isinstance(key, str):
                key = key.lower()
            if not isinstance(key, Hashable) or key in seen:
                raise RecipeError(
                    f"{self.source}, line {line}: the key {key!r} is repeated or is "
                    "no plain name. Give each key once."
                )
            if id(key_node) in written:
                seen.add(key)
            result[key], result.lines[key] = self.construct_object(value, True), line
            if holds_variables and not tag and key in self.overrides:
                result[key] = self.overrides[key]
                if value.start_mark.index > key_node.start_mark.index:
                    self.constructed_objects[value] = result[key]  # For its aliases.
        return result


_Loader.add_constructor(f"{_TAG}map", _Loader.located_dict)
_Loader.add_constructor(f"{_TAG}int", lambda _, node: int(node.value.replace("_", "")))
_Loader.add_multi_constructor(
    "!", lambda loader, tag, node: loader.located_dict(node, tag)
)


class _Dumper(yaml.SafeDumper):
    """Quotes text that would be read back as a number."""


_Dumper.add_implicit_resolver(f"{_TAG}float", NUMBER, list("-+.0123456789"))


def dump(fields: Mapping[str, Any]) -> str:
    """YAML text for plain data, in the order that it has."""
    return yaml.dump(fields, Dumper=_Dumper, sort_keys=False, width=MAX_BYTES)


def number_if_any(value: Any) -> Any:
    """Text such as "8e-5" as a number, and NumPy's values as Python's."""
    if isinstance(value, str) and NUMBER.match(value):
        return parse(value, "A number")
    return value.tolist() if hasattr(value, "tolist") else value


def lists_modifiers(key: Any) -> bool:
    """Whether a key is one that holds a list of modifiers."""
    return isinstance(key, str) and "modifiers" in key.lower()


def load(recipe: files.PathLike, overrides: Mapping[str, Any]) -> tuple[Any, str]:
    """Parses YAML text or a file. Returns its data, and what messages call it."""
    if not isinstance(recipe, str | os.PathLike):
        raise RecipeError(f"A recipe must be a path or YAML text, got {recipe!r}.")
    is_yaml = isinstance(recipe, str) and re.search(r"\n|: |^\s*(- *)?!", recipe)
    is_text = is_yaml and not os.path.isfile(recipe)
    source = "The recipe" if is_text else os.fspath(recipe)
    return parse(str(recipe) if is_text else _read(source), source, overrides), source


def parse(text: str, source: str, overrides: Mapping[str, Any] | None = None) -> Any:
    """Parses YAML text within the limits on size."""
    if len(text) > MAX_BYTES:
        raise RecipeError(f"{source} is larger than the limit of {MAX_BYTES:,} bytes.")
    try:
        _check_size(text, source)
        loader = _Loader(text)
        loader.source, loader.overrides = source, overrides or {}
        loader.root = loader.get_single_node()
        return loader.root and loader.construct_document(loader.root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = " ".join(filter(None, (error.context, error.problem)))
        raise RecipeError(
            f"{source}, line {line}: not valid YAML: {problem}. Check the "
            "indentation (spaces, not tabs), the quotes and the tags."
        ) from None
    except RecipeError:
        raise
    except (yaml.YAMLError, AttributeError, KeyError, ValueError) as error:
        raise RecipeError(f"{source} is not valid YAML: {error}.") from None


def _read(source: str) -> str:
    path = pathlib.Path(source).expanduser()
    if path.suffix.lower() not in _SUFFIXES:
        raise RecipeError(
            f"{source} is neither YAML text nor a file that ends in "
            f"{', '.join(_SUFFIXES)}."
        )
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except UnicodeDecodeError:
        raise RecipeError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise RecipeError(f"Cannot read {source}: {error.strerror}.") from None
    if path.suffix.lower() != ".md" or len(text) > MAX_BYTES:
        return text
    parts = _FENCE.split(text, maxsplit=2)
    if len(parts) < 3:
        raise RecipeError(
            f"{source} has no front matter. Put the recipe between two lines of `---`."
        )
    return "\n" * parts[0].count("\n") + parts[1]  # The lines keep their numbers.


def _check_size(text: str, source: str) -> None:
    """Counts values and depth as they would be with every alias written out."""
    anchors: dict[str, tuple[int, int] | None] = {}
    # For each open collection: its anchor, the count at its start, its deepest level.
    opened: list[list[Any]] = []
    count = 0
    for event in yaml.parse(text, yaml.CSafeLoader):
        place = f"{source}, line {getattr(event.start_mark, 'line', 0) + 1}"
        anchor, size, depth = getattr(event, "anchor", None), 1, 0
        if isinstance(event, yaml.AliasEvent):
            if (found := anchors.get(str(anchor))) is None:
                fault = (
                    "is inside its own anchor, a cycle"
                    if anchor in anchors
                    else "is never defined"
                )
                raise RecipeError(
                    f"{place}: the alias *{anchor} {fault}. Put `&{anchor}` on a value "
                    "that comes before it."
                )
            size, depth = found
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append([anchor, count, len(opened) + 1])
            anchors[str(anchor)] = None
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start, deepest = opened.pop()
            size, depth = 0, deepest - len(opened)
            anchors[str(anchor)] = count - start, depth
        elif isinstance(event, yaml.ScalarEvent):
            size = value_count(event.value)
            anchors[str(anchor)] = size, 0
        count += size
        if opened:
            opened[-1][2] = max(opened[-1][2], len(opened) + depth)
        if count > MAX_VALUES or len(opened) + depth > MAX_DEPTH:
            raise RecipeError(
                f"{place}: with its aliases written out, the recipe passes the limit "
                f"of {MAX_VALUES:,} values or {MAX_DEPTH} levels of nesting."
            )


def value_count(value: Any) -> int:
    """How many values something counts as. Long text counts as several."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return 1 + sum(map(value_count, items))
    return 1 + len(value) // 100 if isinstance(value, str) else 1
