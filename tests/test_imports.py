"""What `import unitprune` and `python -m` reach, each in a new process."""

import sys

import pytest

import unitprune
from tests.stand_ins import execute

PROGRAM = """
import sys, unitprune
assert "tensorflow" not in sys.modules
print(
    unitprune.exporting.export.__name__,
    unitprune.reports.plots.__name__,
    unitprune.models.model_load.get_model.__name__,
    unitprune.experiments.train.train_model.__name__,
    unitprune.data.scaling.vgg_hook.__name__,
)
"""
COMMANDS = "train eval_layer prune_all_layers global_prune compare amc demo"


def test_modules_load_on_first_use():
    done = execute([sys.executable, "-c", PROGRAM])

    expected = "export unitprune.reports.plots get_model train_model vgg_hook\n"
    assert done.stdout == expected, done.stderr


@pytest.mark.parametrize("name", ["exprting", "__main__", "a.b"])
def test_other_names_are_no_attributes(name):
    with pytest.raises(AttributeError, match="'unitprune' has no attribute"):
        unitprune.__getattr__(name)


@pytest.mark.parametrize("name", COMMANDS.split())
def test_an_experiments_module_is_its_command(name):
    done = execute([sys.executable, "-m", f"unitprune.experiments.{name}", "--outdir"])

    assert done.returncode == 2
    assert f"unitprune {name}: error: argument --outdir: expected one" in done.stderr
