"""Reads a model's inputs, labels and sample weights from a .npy or .npz file."""

import contextlib
import pathlib
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from unitprune.data.split import TEST_NAMES
from unitprune.inputs.signature import graph_ends

_INPUTS = ("x", "images", "inputs", "data", "features", "arr_0")
_LABELS = ("y", "labels", "targets", "arr_1")
_WEIGHTS = ("sample_weight", "sample_weights")
# The splits that each use looks for, in order. "" is for names with no split.
_TO_FIT = ("", "train", *reversed(TEST_NAMES))
_TO_VALIDATE = (*TEST_NAMES, "", "train")

# From an array's name, in lower case and without its split, to its name in the file.
Names = Mapping[str, str]


def read_arrays(path: pathlib.Path, model: keras.Model, validation: bool) -> Any:
    """A .npy file's array, or one split of an .npz as `(x, y)` or `(x, y, weights)`.

    Args:
        path: The file.
        model: Arrays may be named after its inputs and outputs.
        validation: Whether the test split is wanted, and not the training split.
    """
    with _reading(path):
        stored = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(stored, np.ndarray):
        return stored

    def read(name: str | None) -> np.ndarray | None:
        with _reading(path):
            return None if name is None else stored[name]

    with stored:
        chosen = _choose(path, stored.files, model, validation)
        x, y, weights = keras.tree.map_structure(read, chosen)
    return (x, y) if weights is None else (x, y, weights)


def read_splits(path: pathlib.Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """The inputs and labels of an .npz file's training split and its test split."""
    with _reading(path):
        stored = np.load(path, allow_pickle=False)
    held = [] if isinstance(stored, np.ndarray) else stored.files
    test = next((name for name in TEST_NAMES if _in_split(held, name)), "test")
    wanted = {
        f"{letter}_{split}": _first(_in_split(held, split), usual)
        for split in ("train", test)
        for letter, usual in (("x", _INPUTS), ("y", _LABELS))
    }
    if missing := [name for name, found in wanted.items() if found is None]:
        raise ValueError(
            f"{path} lacks {' and '.join(missing)}. It has {held}. Save it with "
            "`np.savez(file, x_train=..., y_train=..., x_test=..., y_test=...)`."
        )
    with stored, _reading(path):
        x_train, y_train, x_test, y_test = (stored[name] for name in wanted.values())
    return [(x_train, y_train), (x_test, y_test)]


@contextlib.contextmanager
def _reading(path: pathlib.Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, ValueError, zipfile.BadZipFile, zlib.error):
        raise ValueError(
            f"{path} is not a whole .npy or .npz file of numbers. Pickled objects "
            "are never loaded: save plain arrays with `np.save` or `np.savez`."
        ) from None


def _choose(
    path: pathlib.Path, stored: list[str], model: keras.Model, validation: bool
) -> tuple[list[str], Any, Any]:
    """The names of the inputs, the labels and the weights, all of one split."""
    if validation and "arr_2" in stored:
        raise ValueError(
            f"The arrays in {path} have no names, so it is not clear which are for "
            "validation. Save them as `np.savez(file, x=..., y=...)`."
        )
    wanted = _input_names(model)
    for split in _TO_VALIDATE if validation else _TO_FIT:
        names = _in_split(stored, split)
        if all(name.lower() in names for name in wanted):
            inputs = [names[name.lower()] for name in wanted]
        elif len(wanted) == 1 and (usual := _first(names, _INPUTS)):
            inputs = [usual]
        else:
            continue
        return _with_labels(inputs, names, model)
    names = _in_split(stored, "")
    others = [name for key, name in names.items() if key not in _LABELS + _WEIGHTS]
    if len(wanted) == 1 and 1 in (len(others), len(stored)):
        return _with_labels(others or stored, names, model)
    raise ValueError(
        f"Cannot tell the inputs among the arrays {stored} in {path}. Name them "
        f"{wanted}, or name a single one `x`; labels are `y`."
    )


def _with_labels(
    inputs: list[str], names: Names, model: keras.Model
) -> tuple[list[str], Any, Any]:
    rest = {key: name for key, name in names.items() if name not in inputs}
    labels = _by_output(rest, model, ("{}", "y_{}")) or _first(rest, _LABELS)
    weights = _by_output(rest, model, ("sample_weight_{}",)) or _first(rest, _WEIGHTS)
    return inputs, labels, weights


def _input_names(model: keras.Model) -> list[str]:
    inputs = graph_ends(model)[0]
    if isinstance(inputs, Mapping):
        return sorted(inputs)
    return [x.name for x in keras.tree.flatten(inputs)]


def _in_split(stored: Iterable[str], split: str) -> Names:
    """The arrays of one split, such as `x_test`, `test_images` and `Xtest`."""
    pattern = (
        f"(.+)_{split}|{split}_(.+)|([xy]){split}|{split}([xy])" if split else "(.+)"
    )
    matches = ((re.fullmatch(pattern, name.lower()), name) for name in stored)
    return {"".join(match.groups("")): name for match, name in matches if match}


def _first(names: Names, keys: Iterable[str]) -> str | None:
    return next((names[key.lower()] for key in keys if key.lower() in names), None)


def _by_output(names: Names, model: keras.Model, forms: Iterable[str]) -> Any:
    """The arrays named after outputs, nested like them. Only some come as a dict."""
    outputs = graph_ends(model)[1]
    if outputs is None:
        return None
    if isinstance(outputs, Mapping):
        keys = sorted(outputs)
    elif isinstance(model, keras.Sequential):
        keys = [model.layers[-1].name]
    else:
        keys = model.output_names
    found = {key: _first(names, (form.format(key) for form in forms)) for key in keys}
    if all(found.values()) and len(keys) == len(keras.tree.flatten(outputs)):
        return keras.tree.pack_sequence_as(outputs, [found[key] for key in keys])
    return {key: name for key, name in found.items() if name}
