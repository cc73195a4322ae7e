"""Several devices and workers against one. The workers meet on the loopback address."""

import json
import os
import socket
import subprocess
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import stand_ins
from tests.recipes.helpers import gm, manager
from unitprune.experiments import train
from unitprune.models import model_load

# 1,437 images at this batch leave a last one that the replicas share unequally.
DATA = [
    "get_datasets.batch_size=200",
    "get_datasets.val_size=700",
    "get_datasets.eval_size=50",
]
RECIPE = manager(
    gm(
        params=["conv_1.weight"],
        end_epoch=1,
        mask_type="filter",
        scorer="abs_mrs",
        repair="refit",
    ),
    gm(params=["conv_2.weight"], end_epoch=1, final_sparsity=0.5),
)
TUNING = "prune_and_finetune_model"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """With batch norm, and smooth, so that rounding errors do not grow."""
    keras.utils.set_random_seed(0)
    layers = [keras.Input((8, 8, 1))]
    for index in "12":
        layers += [
            keras.layers.Conv2D(32, 3, padding="same", name=f"conv_{index}"),
            keras.layers.BatchNormalization(),
            keras.layers.Activation("tanh"),
        ]
    model = keras.Sequential([*layers, keras.layers.Flatten(), keras.layers.Dense(10)])
    model.save(path := tmp_path_factory.mktemp("source") / "model.keras")
    return str(path)


def bindings(name, source):
    if name == "train":
        given = {
            "recipe": str(RECIPE),
            "epochs": 2,
            "lr": 0.003,
            "dataset_name": "digits",
        }
        return "train_model", given, [f"get_model.load_path={source!r}"]
    given = {
        "model_dir": source,
        "dataset_name": "digits",
        "n_finetune": 4,
        "lr": 0.003,
    }
    if name == "global_prune":
        return TUNING, {**given, "n_units_target": 3}, []
    schedule = [("conv_1", 0.5), ("conv_2", 0.5)]
    return (
        TUNING,
        {**given, "pruning_schedule": schedule, "epochs": 6, "checkpoint_interval": 1},
        [],
    )


def start(name, source, folder, strategy=None):
    function, given, more = bindings(name, source)
    own = [
        f"{function}.{key}={x!r}" for key, x in {**given, "strategy": strategy}.items()
    ]
    environments = [{}]
    if strategy == "multi_worker":
        with (
            socket.create_server(("127.0.0.1", 0)) as a,
            socket.create_server(("127.0.0.1", 0)) as b,
        ):
            cluster = {"worker": [f"127.0.0.1:{x.getsockname()[1]}" for x in (a, b)]}
        tasks = (
            {"cluster": cluster, "task": {"type": "worker", "index": i}} for i in (0, 1)
        )
        environments = [
            {"TF_CONFIG": json.dumps(x), "no_proxy": "127.0.0.1"} for x in tasks
        ]
    command = stand_ins.command(name, folder, *DATA, *more, *own)
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return [
        subprocess.Popen(command, env={**os.environ, **x}, **output)
        for x in environments
    ]


def finish(processes):
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes), (
        outputs
    )
    return outputs


def assert_alike(folder, other):
    assert (folder / "plan.json").read_text() == (other / "plan.json").read_text()
    ours, theirs = (
        keras.models.load_model(x / "model.keras").get_weights()
        for x in (folder, other)
    )
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-4)


@pytest.mark.parametrize(
    ("name", "strategies"),
    [("train", ["mirrored:2", "multi_worker"]), ("global_prune", ["mirrored:2"])],
)
def test_replicas_end_as_one_device_does(name, strategies, source, tmp_path):
    finish(start(name, source, tmp_path / "one"))

    for strategy in strategies:
        finish(start(name, source, folder := tmp_path / strategy[:4], strategy))

        assert_alike(folder, tmp_path / "one")
        assert len(list((folder / "tb").iterdir())) == 1


def test_a_restart_after_a_killed_worker_loses_nothing(source, tmp_path):
    name, folder = "prune_all_layers", tmp_path / "two"
    finish(start(name, source, tmp_path / "one"))
    chief, worker = start(name, source, folder, "multi_worker")
    while not (folder / "checkpoint").exists() and chief.poll() is None:
        time.sleep(0.01)
    for process in (worker, chief):
        process.kill()
        process.communicate()
    assert not (folder / "model.keras").exists()

    outputs = finish(start(name, source, folder, "multi_worker"))

    assert all("Resuming from" in output for output in outputs)
    assert_alike(folder, tmp_path / "one")


def test_a_remote_folder_is_written_resumed_and_read(tmp_path):
    remote = f"ram://{tmp_path.name}/run"
    stand_ins.train_digits(tmp_path, epochs=2)

    for epochs in (1, 2):
        outcome = stand_ins.train_digits(remote, epochs=epochs, keep_checkpoints=1)

    assert outcome.model_path == f"{remote}/model.keras"
    assert [x for x in tf.io.gfile.listdir(remote) if x.endswith(".index")] == [
        "ckpt-2.index"
    ]
    expected = model_load.get_model(load_path=tmp_path).get_weights()
    for path in (remote, f"{remote}/ckpt-2", outcome.model_path):
        np.testing.assert_equal(
            model_load.get_model(load_path=path).get_weights(), expected
        )


@pytest.mark.parametrize(
    ("strategy", "message"),
    [("many", "Unknown strategy"), ("multi_worker", "needs the variable")],
)
def test_a_bad_strategy(strategy, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train.train_model("digits", strategy=strategy, outdir=tmp_path)
