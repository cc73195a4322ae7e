"""Reads a command's gin files and bindings."""

import importlib.resources
import inspect
import pathlib
import sys
import tokenize
from collections.abc import Callable, Iterable, Sequence

import gin

from unitprune.cli import bindings
from unitprune.utils import checks, log_filters


def shipped_folder() -> pathlib.Path:
    """The folder of the shipped gin files."""
    return pathlib.Path(str(importlib.resources.files("unitprune.gin_configs")))


def find_config(name: str) -> pathlib.Path:
    """A file by its path, or a shipped one by its bare name."""
    path = pathlib.Path(name).expanduser()
    shipped = {file.stem: file for file in sorted(shipped_folder().glob("*.gin"))}
    found = path if path.is_file() else shipped.get(name.removesuffix(".gin"))
    if found is None:
        hint = checks.unknown("gin config", name, shipped)
        raise FileNotFoundError(f"{hint} Or give the path of a file.")
    return found


# gin logs an error for each folder that it searches in vain.
@log_filters.hushed("Path not found: ")
def parse(
    paths: Sequence[pathlib.Path],
    statements: Iterable[str],
    experiment: bindings.Configurable,
    skipped: Sequence[str] = (),
) -> None:
    """Parses the files in order and then the bindings, and locks the config.

    Modules that they import, and files that they include, are looked for beside
    the files and in the working folder.

    Args:
        paths: The files.
        statements: The bindings.
        experiment: The function that they are for, whose bindings an error lists.
        skipped: Other experiments' functions. A file may bind them too, so that one
            serves a whole study.
    """
    for folder in (*(path.resolve().parent for path in paths), pathlib.Path.cwd()):
        sys.path.append(str(folder))
        gin.add_config_file_search_path(str(folder))
    gin.add_config_file_search_path(str(shipped_folder()))
    source = "the config"
    try:
        for path in paths:
            source = str(path)
            with path.open(encoding="utf-8-sig") as file:
                gin.parse_config(file, skip_unknown=list(skipped))
        for binding in statements:
            source = f"--gin_binding={binding}"
            gin.parse_config(binding)
        source = "the config"
        gin.finalize()
    except (SyntaxError, tokenize.TokenError) as error:
        raise ValueError(
            f"Cannot parse {source}: {error}. A binding is `function.argument = value` "
            "with a Python value, so text needs quotes: "
            "--gin_binding=\"train_model.dataset_name='digits'\"."
        ) from error
    except (ImportError, ValueError) as error:
        raise ValueError(
            f"Cannot use {source}: {error}{bindings.hint(str(error), experiment)}"
        ) from error


def require_bound(function: Callable[..., object]) -> None:
    """Refuses a config that leaves a required argument of `function` unbound."""
    bound = gin.get_bindings(function, resolve_references=False)
    missing = [
        f"{function.__name__}.{name}"
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.default is gin.REQUIRED and name not in bound
    ]
    if missing:
        raise ValueError(
            f"Required bindings are missing: {', '.join(missing)}. Give each as "
            f'--gin_binding="{missing[0]}=...", or in a --gin_config file.'
        )
