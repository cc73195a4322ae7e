"""The built-in rules need nothing but what a user's rule has."""

import ast
import pathlib

import keras
import pytest
from keras import layers

import unitprune
from tests import zoo
from unitprune.graph.groups import discovery, rules

PUBLIC = {name for name in dir(unitprune.Flow) if not name.startswith("_")}
RULE_FILES = sorted(pathlib.Path(rules.__file__).parent.glob("*.py"))
ALLOWED_IMPORTS = (
    "unitprune.backend",
    "unitprune.graph.groups.flow",
    "unitprune.graph.groups.rules",
    "unitprune.graph.tracing",
    "unitprune.utils",
)


@pytest.mark.parametrize("path", RULE_FILES, ids=lambda path: path.stem)
def test_a_built_in_rule_uses_only_public_calls(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "flow":
            assert node.attr in PUBLIC and isinstance(node.ctx, ast.Load), node.lineno
        if isinstance(node, ast.ImportFrom) and node.module.startswith("unitprune"):
            # An `Entry` is an operation, which needs a rule like any other.
            is_entry = [alias.name for alias in node.names] == ["Entry"]
            assert node.module.startswith(ALLOWED_IMPORTS) or is_entry, node.lineno


def test_every_public_call_is_documented():
    page = (pathlib.Path(zoo.__file__).parents[1] / "docs" / "engine.md").read_text()
    section = page.partition("## A rule for your own layer")[2]

    missing = {x for x in PUBLIC if f"`{x}(" not in section and f"`{x}`" not in section}

    assert len(PUBLIC) > 30 and not missing


def test_a_kernel_in_a_residual_stream_has_its_output_axis():
    inputs = keras.Input((4, 4, 2))
    x = zoo.conv(4, "a")(inputs)
    x = x + layers.Conv2DTranspose(4, 3, padding="same")(x)
    structure, _ = discovery.open_model(zoo.head(inputs, x + zoo.conv(4)(x)), None)

    found = structure.producer_kernels(structure.by_name["a"])

    assert [axis for _, axis in found] == [3, 2, 3]
