"""Finds the stages and modifiers in a recipe, with its variables worked out."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from unitprune.recipes.format import document
from unitprune.recipes.format.document import LocatedDict, RecipeError, lists_modifiers
from unitprune.recipes.format.expressions import Variables
from unitprune.utils import checks, files

Overrides = Mapping[str, Any] | str | None
# The stage of the modifiers that are in no stage.
TOP = ""
_METADATA = "__metadata__"


def read(
    recipe: files.PathLike, overrides: Overrides = None
) -> dict[str, list[LocatedDict]]:
    """The tagged mappings of each stage. See `ScheduledModifierManager.from_yaml`."""
    given = _read_overrides(overrides)
    data, source = document.load(recipe, given)
    if not isinstance(data, LocatedDict) or data.tag:
        bare, data = data, LocatedDict(source, 1)
        data["modifiers"] = bare if isinstance(bare, list | LocatedDict) else None
    _check_version(data)
    data.pop(_METADATA, None)
    stages = {key: data.pop(key) for key in list(data) if _is_stage(data[key])}
    _require_declared(given, [data, *stages.values()], source)
    outer = Variables(data)
    try:
        found = {TOP: _modifiers(data, outer)}
        for name, stage in stages.items():
            found[str(name)] = _modifiers(stage, Variables(stage, outer))
    except RecursionError:
        raise RecipeError(f"{source}: its variables are nested too deeply.") from None
    if not any(found.values()):
        raise RecipeError(
            f"{source} has no modifiers. List them, each with a tag such as "
            "!GMPruningModifier, under a key that contains `modifiers`."
        )
    return {name: each for name, each in found.items() if each}


def _check_version(data: LocatedDict) -> None:
    version = str(data.get("version", 1))
    if re.match(r"([2-9]|\d\d)", version):
        raise RecipeError(
            f"{data.place('version')}: the recipe has format version {version}, and "
            "this unitprune reads version 1. Upgrade unitprune."
        )


def _is_stage(value: Any) -> bool:
    return (
        isinstance(value, LocatedDict)
        and not value.tag
        and any(map(lists_modifiers, value))
    )


def _tagged(value: Any) -> Iterator[LocatedDict]:
    if isinstance(value, LocatedDict) and value.tag:
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tagged(each)


def _modifiers(mapping: LocatedDict, variables: Variables) -> list[LocatedDict]:
    found = []
    for key, value in mapping.items():
        place = mapping.place(key)
        if lists_modifiers(key):
            listed = value if isinstance(value, list) else [value]
            for each in () if value is None else listed:
                if not isinstance(each, LocatedDict) or not each.tag:
                    where = each.place() if isinstance(each, LocatedDict) else place
                    raise RecipeError(
                        f"{where}: each modifier needs a tag, as in "
                        "`- !EpochRangeModifier`."
                    )
                found.append(variables.resolve(each, place))
        elif (stray := next(_tagged(value), None)) is not None:
            raise RecipeError(
                f"{stray.place()}: !{stray.tag} is under `{key}`. Modifiers must be "
                "under a key that contains `modifiers`."
            )
        else:
            variables.get(key, place)  # A fault counts in an unused variable too.
    return found


def _read_overrides(given: Overrides) -> dict[str, Any]:
    values: Any = given or {}
    if isinstance(values, str):
        if not values.lstrip().startswith("{"):
            values = "{" + re.sub(r"(^|,)\s*(\w+)\s*=", r"\1 \2: ", values) + "}"
        values = document.parse(values, "The overrides")
    if not isinstance(values, Mapping):
        raise RecipeError(
            f"Overrides must be a dict, JSON or `a=1,b=2`, got {given!r}."
        )
    return {name: document.number_if_any(value) for name, value in values.items()}


def _require_declared(
    names: Iterable[str], scopes: list[LocatedDict], source: str
) -> None:
    declared = [str(k) for scope in scopes for k in scope if not lists_modifiers(k)]
    for name in names:
        if name not in declared:
            raise RecipeError(
                f"{source}: cannot override `{name}`. "
                + checks.unknown("variable", name, declared)
            )
