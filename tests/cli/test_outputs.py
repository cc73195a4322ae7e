"""What `prune` and `export` may replace. They run in this process."""

import argparse
import os
import pathlib
import re
import shutil

import keras
import numpy as np
import pytest

from tests import stand_ins, zoo
from unitprune.cli import export, prune, startup


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr(startup, "start_keras", lambda imports: None)
    zoo.mlp().save("m.keras")
    np.save("x.npy", np.random.default_rng(0).normal(size=(64, 5)))
    parser = argparse.ArgumentParser()
    parser.set_defaults(imports=[])
    commands = parser.add_subparsers()
    prune.add_commands(commands)
    export.add_commands(commands)

    def run(line):
        budget = " --keep_macs=0.5" * line.startswith("prune")
        args = parser.parse_args(f"{line} --overwrite{budget}".split())
        return args.run(args)

    return run


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("prune m.keras --output=m.keras", "would replace m.keras"),
        ("prune m.keras --output=a.keras --report=m.keras", "--report=m.keras would"),
        ("prune m.keras --output=~/here/m.keras", "would replace m.keras"),
        ("prune soft.keras --output=m.keras", "would replace soft.keras"),
        ("prune m.keras --output=hard.keras", "would replace m.keras"),
        ("prune m.keras --output=a.keras --plan=x.npy", "would replace x.npy"),
        ("prune m.keras --output=a.keras --plan=here/a.keras", "different files"),
        ("prune m.keras --output=a.keras --report=other.keras", "is not the .html"),
        ("export m.keras --output=m.keras --format=onnx", "would replace m.keras"),
        ("export m.keras --output=x.npy --format=litert", "would replace x.npy"),
    ],
)
def test_an_input_is_never_replaced(run, tmp_path, line, message):
    os.symlink("m.keras", "soft.keras")
    os.symlink(".", "here")
    os.link("m.keras", "hard.keras")
    shutil.copy("m.keras", "other.keras")
    before = stand_ins.contents(tmp_path)

    with pytest.raises((OSError, ValueError), match=message):
        run(f"{line} --data=x.npy")

    assert stand_ins.contents(tmp_path) == before


@pytest.mark.parametrize(
    "flags", ["--output=run/model.keras", "--output=a.keras --plan=run/run.json"]
)
def test_nor_is_a_file_of_the_run_that_is_read(run, digits_run, flags):
    shutil.copytree(digits_run, "run")

    with pytest.raises(ValueError, match="which is an input"):
        run(f"prune run --data=digits {flags}")


def test_nor_is_a_photo(run):
    stand_ins.write_photos(pathlib.Path("photos"))

    with pytest.raises(ValueError, match="which is an input"):
        run("export m.keras --data=photos --format=onnx --output=photos/test/cat/0.png")


def test_the_files_metric_is_measured_on_the_test_split(run):
    model = keras.Sequential(
        [keras.Input((5,)), keras.layers.Dense(8, "relu"), keras.layers.Dense(1)]
    )
    model.compile("sgd", "mse", metrics=["mae"])
    model.save("m.keras")
    x = np.load("x.npy")
    y = np.asarray(model(x))
    np.savez("data.npz", x_train=x, y_train=y, x_test=x, y_test=y + 1.375)

    printed = run(
        "prune m.keras --output=a.keras --data=data.npz --validation_data=data.npz"
    )

    assert re.search(r"(mae|mean.absolute.error) +1\.375 ", printed)
