"""After a library call, the program draws the numbers that it would have drawn."""

import keras
import pytest

import unitprune
from tests import stand_ins, zoo
from tests.backends import random_draws
from unitprune import exporting, recipes

pytestmark = pytest.mark.usefixtures("brief_timings")

RECIPE = """
modifiers:
  - !GMPruningModifier
    params: __ALL_PRUNABLE__
    init_sparsity: 0.1
    final_sparsity: 0.5
    start_epoch: 0
    end_epoch: 1
    update_frequency: 1
    mask_type: filter
"""


def pruner(model, data, folder):
    pruner = unitprune.UnitPruner(model, data, "rand")
    pruner.prune_layer("a", pruning_count=2)
    pruner.shrink()


def recipe(model, data, folder):
    recipes.ScheduledModifierManager.from_yaml(RECIPE).apply(model, data)


CALLS = {
    "analyze": lambda model, data, _: unitprune.analyze(model, data),
    "remove_units": lambda model, *_: unitprune.remove_units(model, {"a": [0]}),
    "prune and finetune": lambda model, data, _: unitprune.finetune(
        unitprune.prune(model, data, keep_macs=0.6), data, epochs=1
    ),
    "UnitPruner": pruner,
    "export": lambda model, _, folder: exporting.export(model, folder / "saved"),
    "recipe": recipe,
    "experiment": lambda model, _, folder: stand_ins.train_digits(folder, epochs=1),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_leaves_the_random_states(name, tmp_path):
    model = zoo.mlp()
    data = zoo.batch(model, 50)
    keras.utils.set_random_seed(1)
    expected = random_draws(), random_draws()
    keras.utils.set_random_seed(1)
    first = random_draws()

    CALLS[name](model, data, tmp_path)

    assert (first, random_draws()) == expected
