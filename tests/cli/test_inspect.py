import json
import sys

import h5py
import keras
import numpy as np
import pytest

from tests import stand_ins, zoo
from unitprune.models import model_load

MODULE = """
import keras, unitprune

@keras.saving.register_keras_serializable("mine")
class Twice(keras.Layer):
    def call(self, x):
        return 2 * x

@unitprune.rule(Twice)
def twice(layer, flow):
    flow.carry()
"""


def unitprune(*arguments):
    return stand_ins.execute([sys.executable, "-m", "unitprune", *arguments])


def test_inspect_prune_and_finetune_with_a_users_layer(tmp_path):
    (tmp_path / "mine.py").write_text(MODULE)
    exec(MODULE, own := {})
    model = zoo.chain(
        (None, 3),
        keras.layers.Dense(8, name="a"),
        own["Twice"](),
        keras.layers.Dense(2),
    )
    model.save(path := tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(99, 5, 3)))
    mine = f"--import={tmp_path / 'mine.py'}"

    without, shown = (
        unitprune("inspect", path),
        unitprune("inspect", path, mine, "--image_size=5"),
    )
    flags = (
        f"--data={tmp_path / 'x.npy'}",
        "--keep_macs=0.5",
        f"--output={tmp_path / 'small.keras'}",
    )
    pruned = unitprune("prune", path, mine, *flags, "--finetune_epochs=2")

    assert (without.returncode, "--import" in without.stderr) == (1, True)
    assert shown.stdout.splitlines()[2].split() == [
        "a",
        "prunable",
        "8",
        "1",
        "1",
        "200",
        "48",
    ]
    assert "is locked: they are a model output" in shown.stdout
    assert "2 steps of fine-tuning" in pruned.stdout


@pytest.mark.filterwarnings("ignore")
def test_a_keras_2_file_loads_and_one_with_code_does_not(tmp_path):
    model = zoo.chain(
        (5, 5, 2), keras.layers.DepthwiseConv2D(3), keras.layers.Conv2DTranspose(2, 2)
    )
    model.save(path := tmp_path / "old.h5")
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        for layer in config["config"]["layers"][1:]:
            layer["config"]["groups"] = 1
        file.attrs["model_config"] = json.dumps(config)
    zoo.chain((2,), keras.layers.Lambda(lambda x: x)).save(tmp_path / "code.h5")

    loaded = model_load.get_model(load_path=path)

    x = zoo.batch(model)[0]
    np.testing.assert_array_equal(zoo.predict(loaded, x), zoo.predict(model, x))
    with pytest.raises(ValueError, match="no Python lambdas"):
        model_load.get_model(load_path=tmp_path / "code.h5")
