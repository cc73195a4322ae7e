"""A grid on worker processes, of which one is killed in the middle of a cell."""

import os
import subprocess

import pytest

from tests import stand_ins

SCORER = """
import multiprocessing, os, pathlib, signal
import gin, unitprune

@unitprune.register_scorer
def fatal(stats, power=1):
    marker = pathlib.Path(__file__).with_name("doomed")
    if multiprocessing.parent_process():
        try:
            marker.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        except FileNotFoundError:
            pass
    return stats.variance**power
"""
GRID = """
import fatal_scorer
compare_methods.scorers = ['rand', @fatal, @inverse/fatal]
inverse/fatal.power = -0.0
compare_methods.repairs = ['mean']
compare_methods.budgets = [0.2]
compare_methods.seeds = [1]
compare_methods.finetune_epochs = [0, 1]
compare_methods.optimizer = @keras.optimizers.AdamW
compare_methods.loss = @keras.losses.CategoricalCrossentropy
keras.losses.CategoricalCrossentropy.label_smoothing = 0.1
get_datasets.val_size = 200
"""


def compare(folder, network, name, *bindings):
    source = f"compare_methods.model_dir='{network}'"
    command = stand_ins.command(
        "compare", folder / name, source, *bindings, config=folder / "grid.gin"
    )
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ)
    assert done.returncode == 0, done.stderr
    return (folder / name / "compare.csv").read_text()


@pytest.fixture(scope="module")
def study(digits_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    (folder / "fatal_scorer.py").write_text(SCORER)
    (folder / "grid.gin").write_text(GRID)
    return folder, compare(folder, digits_run, "alone")


@pytest.mark.parametrize("executor", ["dask_executor", "process_pool"])
def test_a_killed_worker_changes_no_row(study, digits_run, executor):
    folder, expected = study
    (folder / "doomed").touch()

    table = compare(
        folder, digits_run, executor, f"compare_methods.executor=@{executor}"
    )

    assert not (folder / "doomed").exists()
    assert table == expected and len(table.splitlines()) == 1 + 1 + 6
