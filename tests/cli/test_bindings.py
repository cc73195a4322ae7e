import importlib
import inspect
import subprocess
import sys

import gin
import keras
import pytest

from tests import stand_ins
from unitprune.cli import bindings, config, experiment

COMMANDS = list(experiment._EXPERIMENTS)


def parse(name, folder, text):
    importlib.import_module(f"unitprune.experiments.{name}")
    (folder / "study.gin").write_text(text)
    skipped = experiment._other_selectors(name)
    config.parse([folder / "study.gin"], [], experiment._configurable(name), skipped)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_list_is_what_gin_takes(name):
    importlib.import_module(f"unitprune.experiments.{name}")
    listed = bindings.all_defaults(experiment._configurable(name))

    for index, (function, defaults) in enumerate(listed.items()):
        selector = function if index else f"{name}.{function}"
        found = gin.get_configurable(selector)
        bindable = []
        for key in inspect.signature(
            found.__init__ if inspect.isclass(found) else found
        ).parameters:
            try:
                gin.bind_parameter(f"{selector}.{key}", None)
                bindable += [key] * (key != "self")
            except ValueError:
                pass
        assert list(defaults) == bindable


def test_help_lists_them():
    done = stand_ins.execute([*stand_ins.command("compare", "unused"), "--help"])

    assert "compare_methods.model_dir = (required)" in done.stdout
    assert "compare_methods.scorers = (('reconstruction', 'measured')" in done.stdout
    assert "get_datasets.batch_size = 32" in done.stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "train_model.epoch = 3",
            "Did you mean 'epochs'.*, lr_schedule, loss, regularizer",
        ),
        ("get_datasets.batchsize = 3", "Did you mean 'batch_size'.*eval_size"),
        (
            "trainmodel.epochs = 3",
            "(?s)Did you mean 'train_model'.*bindings: dataset_name",
        ),
        ("get_model.model_arch_name = @my_net", "needs `@gin.configurable`"),
    ],
)
def test_an_error_lists_them(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        parse("train", tmp_path, text)


def test_one_file_serves_several_commands(tmp_path):
    (tmp_path / "study.gin").write_text(
        "get_datasets.dataset_name = 'digits'\n"
        "get_model.model_arch_name = 'digits_conv'\n"
        "train_model.epochs = 1\n"
        "train_model.regularizer = @GroupLasso\n"
        "GroupLasso.strength = 1e-5\n"
        "process_pool.workers = 3\n"
        f"compare_methods.model_dir = ['{tmp_path / 'net'}']\n"
        "compare_methods.scorers = ['norm', 'apoz']\n"
        "compare_methods.repairs = ['mean']\n"
        "compare_methods.budgets = [0.5]\n"
        "compare_methods.seeds = [1, 2]\n"
    )
    logs = ""
    for name, outdir in (("train", "net"), ("compare", "grid")):
        command = stand_ins.command(
            name, tmp_path / outdir, config=tmp_path / "study.gin"
        )
        done = subprocess.run(command, capture_output=True)
        assert done.returncode == 0, done.stderr
        logs += done.stderr.decode()
    assert "\r" not in logs and "conv_1" not in logs

    table = [sys.executable, "-m", "unitprune", "table", tmp_path / "grid"]
    stand_ins.execute(
        [*table, "--baseline=norm", f"--output={tmp_path}/t.tex"], check=True
    )
    assert "vs. norm" in (tmp_path / "t.tex").read_text()
    refused = stand_ins.execute([*table, f"--output={tmp_path}/grid/compare.csv"])
    assert refused.returncode == 1 and "would replace" in refused.stderr


def test_the_names_of_deadunits(tmp_path):
    parse(
        "train",
        tmp_path,
        "GenericConvnet.use_batchnorm = True\nGenericConvnet.use_masked_layers = True\n"
        "get_datasets.prefetch_n = None\nget_model.prepare_for_pruning = True\n",
    )

    outcome = stand_ins.train_digits(tmp_path / "run", epochs=1)

    assert keras.saving.load_model(outcome.model_path).get_layer("conv_1_bn")
