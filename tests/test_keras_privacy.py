"""Nothing but `keras_internals.py` reaches inside Keras or TensorFlow."""

import ast
import pathlib

import pytest

ROOT = pathlib.Path(__file__).parents[1]
PRIVATE_MODULES = ("keras.src", "tensorflow.python", "unittest.mock")
NAMED_TUPLE = {"_asdict", "_fields", "_make", "_replace"}
# The private names and the `vars` that belong to no Keras or TensorFlow object.
NOT_KERAS = {
    "pruning/amc/baselines.py": {"_n_updates"},  # Stable-Baselines3's.
    "pruning/backend/macs/torch_counter.py": {  # The names of PyTorch's kernels.
        "_cudnn_rnn",
        "_scaled_dot_product_flash_attention_for_cpu",
    },
    "pruning/recipes/modifiers/rate_modifiers.py": {"_timing"},
    "pruning/experiments/amc.py": {"vars(config)"},
    "pruning/experiments/common/provenance.py": {"vars(thing)", "__dict__"},
    "pruning/utils/gin_references.py": {"vars(gin.config)"},
    "pruning/oneshot/call.py": {"_repr_html_"},
    "models/applications.py": {"vars(keras.applications)"},  # A module's public names.
}


def is_private(name):
    is_special = name.startswith("__") and name != "__dict__"
    return name.startswith("_") and not is_special and name not in NAMED_TUPLE


def intrusions(source):
    """The private imports and attributes, and the calls of `vars`, in a module."""
    nodes = list(ast.walk(ast.parse(source)))
    attributes = [x for x in nodes if isinstance(x, ast.Attribute)]
    own = {x.attr for x in attributes if ast.unparse(x.value) == "self"} - {"__dict__"}
    own |= {x.name for x in nodes if isinstance(x, ast.FunctionDef)}
    found = {x.attr for x in attributes if is_private(x.attr)} - own
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + alias.name for alias in node.names)
            found |= {name for name in names if name.startswith(PRIVATE_MODULES)}
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            if node.func.id == "vars" and ast.unparse(node) != "vars(self)":
                found.add(ast.unparse(node))
            elif node.func.id in ("getattr", "hasattr", "setattr", "delattr"):
                name = getattr(node.args[1], "value", None)
                found |= {name} if isinstance(name, str) and is_private(name) else set()
    return found


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from keras.src import ops", {"keras.src.ops"}),
        ("from unittest import mock", {"unittest.mock"}),
        ("layer._layers, layer.__dict__", {"_layers", "__dict__"}),
        ("hasattr(layer, '_built'), vars(layer)", {"_built", "vars(layer)"}),
        ("self._size, other._size, layer.__name__", set()),
    ],
)
def test_the_scan_finds_each_kind_of_use(source, expected):
    assert intrusions(source) == expected


def test_one_file_has_every_use():
    found = {}
    for folder in ("pruning", "data", "models"):
        for path in (ROOT / folder).rglob("*.py"):
            name = path.relative_to(ROOT).as_posix()
            if uses := intrusions(path.read_text()) - NOT_KERAS.get(name, set()):
                found[name] = uses

    assert "_compile_config" in found.pop("pruning/backend/keras_internals.py")
    assert found == {}
