"""A run that is killed, or meets a full disk, resumes to the unbroken run's weights."""

import os
import shutil
import signal
import sys

import pytest

from tests import stand_ins
from tests.stand_ins import command, execute

# Runs the command line after `SABOTAGE`, which may use these.
PROGRAM = """
import glob, os, resource, signal, sys
from unitprune.cli import startup
from unitprune.cli.main import main

startup.start_tensorflow([])  # As the command would, which chooses the kernels.
import tensorflow as tf
from unitprune.training.summaries import Logger

def before_call(owner, name, number, action):
    original, calls = getattr(owner, name), []
    def wrapper(*args, **kwargs):
        calls.append(None)
        if len(calls) == number:
            action()
        return original(*args, **kwargs)
    setattr(owner, name, wrapper)

def kill():
    os.kill(os.getpid(), signal.SIGKILL)

def tear_the_newest_checkpoint():
    os.truncate(max(glob.glob(sys.argv[2].partition("=")[2] + "/*.index")), 50)
    kill()

def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

SABOTAGE
main()
"""
SABOTAGES = {
    "killed between steps": "before_call(Logger, 'on_train_batch_end', 17, kill)",
    "killed in a save": (
        "before_call(tf.train.CheckpointManager, '_record_state', 3, "
        "tear_the_newest_checkpoint)"
    ),
    "disk full in a save": (
        "before_call(tf.train.CheckpointManager, 'save', 2, fill_the_disk)"
    ),
    "disk full at the end": (
        "from unitprune.graph.surgery import shrink; "
        "before_call(shrink, 'shrink', 1, fill_the_disk)"
    ),
}


@pytest.fixture(scope="module")
def pruning(tmp_path_factory):
    """The arguments of a run with dropout and batch norm, and its unbroken result."""
    folder = tmp_path_factory.mktemp("unbroken")
    stand_ins.use_batch_norm(dropout=True)
    stand_ins.train_digits(folder / "source", epochs=1)
    settings = {
        "model_dir": str(folder / "source"),
        "pruning_schedule": [("conv_1", 0.5), ("conv_2", 0.5), ("dense_1", 0.5)],
        "n_finetune": 8,
        "epochs": 3,
        "lr": 0.01,
        "checkpoint_interval": 1,
        "log_interval": 100,
    }
    bindings = [f"prune_and_finetune_model.{k}={v!r}" for k, v in settings.items()]
    bindings += [f"get_datasets.{k}={v}" for k, v in stand_ins.DATA.items()]
    execute(command("prune_all_layers", folder / "run", *bindings), check=True)
    return bindings, folder / "run"


@pytest.mark.parametrize("name", SABOTAGES)
def test_resume(pruning, tmp_path, name):
    bindings, unbroken = pruning
    arguments = command("prune_all_layers", tmp_path, *bindings)
    program = PROGRAM.replace("SABOTAGE", SABOTAGES[name])

    broken = execute([sys.executable, "-c", program, *arguments[3:]])

    if name.startswith("killed"):
        assert broken.returncode == -signal.SIGKILL, broken.stderr
    else:
        assert broken.returncode == 1 and "Traceback" not in broken.stderr
        assert "Could not write" in broken.stderr and not list(
            tmp_path.glob(".partial*")
        )
    assert not (tmp_path / "model.keras").exists()
    resumed = execute(arguments)
    assert resumed.returncode == 0 and "Resuming from" in resumed.stderr, resumed.stderr
    stand_ins.assert_same_checkpoint(tmp_path / "ckpt-3", unbroken / "ckpt-3")
    for file in ("results.json", "plan.json"):
        assert (tmp_path / file).read_text() == (unbroken / file).read_text()


def test_a_command_resumes_with_the_kernels_that_the_run_began_with(
    pruning, tmp_path, monkeypatch
):
    bindings, whole, cut = pruning[0], tmp_path / "whole", tmp_path / "cut"
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    execute(command("prune_all_layers", whole, *bindings), check=True)
    os.truncate(shutil.copytree(whole, cut) / "ckpt-3.index", 50)
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS")

    module = [sys.executable, "-m", "unitprune.experiments.prune_all_layers"]
    resumed = execute([*module, *command("", cut, *bindings)[4:]])

    assert resumed.returncode == 0 and "ckpt-2." in resumed.stderr, resumed.stderr
    assert '"onednn": false' in (cut / "kernels.json").read_text()
    stand_ins.assert_same_checkpoint(cut / "ckpt-3", whole / "ckpt-3")
