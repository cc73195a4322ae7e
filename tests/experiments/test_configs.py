"""Every shipped gin file parses, and the small ones run."""

import inspect

import gin
import pytest

from unitprune.cli import config
from unitprune.experiments import (
    amc,
    compare,
    eval_layer,
    global_prune,
    prune_all_layers,
    train,
)

FUNCTIONS = {
    "amc": amc.search_widths,
    "compare": compare.compare_methods,
    "train": train.train_model,
    "eval_layer": eval_layer.prune_layer_and_eval,
    "prune_all_layers": prune_all_layers.prune_and_finetune_model,
    "global_prune": global_prune.prune_and_finetune_model,
}
SHIPPED = sorted(path.stem for path in config.shipped_folder().glob("*.gin"))


def test_each_command_has_a_default_and_a_small_config():
    names = [
        f"{command}_{x}" for command in FUNCTIONS for x in ("default", "small_conv")
    ]

    assert sorted([*names, "train_cub200"]) == SHIPPED


@pytest.mark.parametrize("name", SHIPPED)
def test_a_config_leaves_only_the_model_to_be_bound(name):
    (function,) = [f for command, f in FUNCTIONS.items() if name.startswith(command)]

    gin.parse_config_file(str(config.find_config(name)))

    parameters = inspect.signature(function).parameters.values()
    required = {p.name for p in parameters if p.default is gin.REQUIRED}
    assert required - gin.get_bindings(function).keys() <= {"model_dir"}


def test_the_small_configs_run_one_after_the_other(tfds_dir, tmp_path):
    def run(command, **short):
        gin.clear_config()
        gin.parse_config_file(str(config.find_config(f"{command}_small_conv")))
        source = {"model_dir": tmp_path / "train"}
        given = (
            {"data_options": {"data_dir": tfds_dir}} if command == "train" else source
        )
        return FUNCTIONS[command](outdir=tmp_path / command, **given, **short)

    full = run("train", epochs=2)
    table = run("eval_layer", n_exps=2)
    halved = run("prune_all_layers", n_finetune=1, epochs=5)
    trimmed = run("global_prune", n_units_target=2, n_finetune=1)

    compared = run("compare", repairs=["mean"], budgets=[0.5], seeds=[8])

    assert len(compared.read_text().splitlines()) == 2 + 7
    assert len(list(table.parent.glob("*.pickle"))) == 5 * 12
    assert run("amc", episodes=2).macs <= 0.3 * full.macs
    assert halved.macs < trimmed.macs < full.macs == 6_044_416
