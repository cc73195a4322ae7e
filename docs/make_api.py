"""Writes api.md from the docstrings of the public names. `make docs` runs it."""

import pathlib
import re

import griffe
import griffe2md

Member = griffe.Object | griffe.Alias

PAGE = pathlib.Path(__file__).with_name("api.md")
HEAD = """# API reference

`make docs` writes this page from the docstrings. [Which tool to use](choosing.md) is
the place to start, and [Recipes](recipes.md#modifiers) lists each modifier's fields.
"""
# Each public module, with its public names if it has no `__all__`.
MODULES = {
    "unitprune": None,
    "unitprune.exporting": ["export", "memory_needs"],
    "unitprune.pruner": [
        "get_pruning_measurements",
        "process_layers2prune",
        "prune_model_with_scores",
    ],
    "unitprune.recipes": None,
    "unitprune.amc": None,
    "unitprune.data": None,
    "unitprune.models.model_load": ["get_model"],
    "unitprune.models.arch": ["generic_convnet"],
}
STYLE: griffe2md.ConfigDict = {
    # Without private members, and the methods that only the training loop calls.
    "filters": ["!^_", "!^(bind|catch_up|locating_errors|title)$"],
    "heading_level": 3,
    "line_length": 88,
    "show_bases": False,
    "show_if_no_docstring": False,
    "summary": False,
}
# griffe2md links each name to an anchor that only MkDocs would make.
_MKDOCS_LINK = re.compile(r"\[([^\[\]]*)\]\(#[^)]*\)")


def public_members() -> dict[str, list[Member]]:
    """The public functions and classes of each module, read without importing it."""
    options: griffe.GoogleOptions = {"returns_multiple_items": False}
    package = griffe.load(
        "unitprune", docstring_parser="google", docstring_options=options
    )
    modules = package.modules_collection
    return {
        path: [modules[path][str(name)] for name in names or modules[path].exports]
        for path, names in MODULES.items()
    }


def render(members_by_module: dict[str, list[Member]]) -> str:
    """The page: for each module its functions, and then its classes."""
    parts = [HEAD]
    for path, members in members_by_module.items():
        parts.append(f"## `{path}`")
        for member in sorted(members, key=lambda x: (x.is_class, x.name.lower())):
            style = STYLE | {"inherited_members": not _has_base_among(member, members)}
            parts.append(griffe2md.render_object_docs(member, style))
    page = _MKDOCS_LINK.sub(r"\1", "\n\n".join(parts))
    return re.sub(r"\n\s*\n", "\n\n", page).strip() + "\n"


def _has_base_among(member: Member, others: list[Member]) -> bool:
    """Whether another entry already shows what this one inherits."""
    paths = {other.canonical_path for other in others}
    return member.is_class and any(base.path in paths for base in member.mro())


if __name__ == "__main__":
    PAGE.write_text(render(public_members()), encoding="utf-8")
