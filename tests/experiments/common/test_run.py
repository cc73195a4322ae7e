"""Damaged checkpoints, other kernels, and the batch norm statistics of a run's end."""

import os
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import stand_ins
from unitprune import data
from unitprune.experiments import amc, global_prune, prune_all_layers, train
from unitprune.experiments.common import onednn
from unitprune.models import model_load
from unitprune.training import recovery

DATA = {**stand_ins.DATA, "batch_size": 480}  # Three steps an epoch.


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Conv2D(8, 3, name="conv"),
            layers.BatchNormalization(name="norm"),
            layers.ReLU(),
            layers.Flatten(),
            layers.Dense(10),
        ]
    )
    model.save(path := tmp_path_factory.mktemp("source") / "model.keras")
    return path


def trained(source, outdir, epochs=3, **settings):
    return train.train_model(
        "digits",
        epochs=epochs,
        checkpoint_every_n_epoch=1,
        outdir=outdir,
        data_options=DATA,
        model_options={"load_path": source},
        **settings,
    )


def by_layer(source, outdir, epochs=2):
    return prune_all_layers.prune_and_finetune_model(
        [("conv", 0.5)],
        source,
        "digits",
        epochs=epochs,
        lr=0.02,
        outdir=outdir,
        data_options=DATA,
    )


def by_unit(source, outdir, units=3):
    return global_prune.prune_and_finetune_model(
        "digits",
        n_units_target=units,
        n_finetune=2,
        lr=0.02,
        model_dir=source,
        outdir=outdir,
        data_options=DATA,
    )


def searched(source, outdir, **settings):
    return amc.search_widths(
        source, 0.6, "digits", "random", outdir=outdir, data_options=DATA, **settings
    )


@pytest.fixture(scope="module")
def whole(source, tmp_path_factory):
    trained(source, folder := tmp_path_factory.mktemp("whole"))
    return folder


def assert_fitting(path):
    model = model_load.get_model(load_path=path)
    epoch = data.get_datasets("digits", **DATA).training_batches(0).take(3)
    values = np.concatenate([model.get_layer("conv")(x) for x, _ in epoch])
    values, norm = values.astype(float), model.get_layer("norm")
    # A search trains on whole batches only, and so leaves out a few images.
    np.testing.assert_allclose(norm.moving_mean, values.mean((0, 1, 2)), atol=0.01)
    np.testing.assert_allclose(
        norm.moving_variance, values.var((0, 1, 2)), rtol=0.03, atol=1e-6
    )


def test_training_ends_with_statistics_that_fit(whole):
    assert_fitting(whole)
    assert_fitting(whole / "model.keras")


def test_a_schedule_ends_with_statistics_that_fit(source, tmp_path):
    assert_fitting(by_layer(source, tmp_path).model_path)
    assert_fitting(tmp_path)


def test_a_lengthened_run_scores_and_ends_as_an_unbroken_one(source, tmp_path):
    unbroken = by_unit(source, tmp_path / "whole")
    by_unit(source, tmp_path / "parts", units=1)

    lengthened = by_unit(source, tmp_path / "parts")

    assert_fitting(lengthened.model_path)
    assert lengthened.test_loss == unbroken.test_loss
    stand_ins.assert_same_checkpoint(
        tmp_path / "whole/ckpt-3", tmp_path / "parts/ckpt-3"
    )


@pytest.mark.parametrize("tuning", ["num_ft_epochs", "finetune_epochs"])
def test_a_search_ends_with_statistics_that_fit(source, tmp_path, tuning):
    settings = {"episodes": 1, "final_refit": False, tuning: 1}

    assert_fitting(searched(source, tmp_path, **settings).model_path)


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "pattern", "expected"),
    [
        (halve, "ckpt-3.index", "ckpt-2"),
        (halve, "ckpt-3.data*", "ckpt-2"),
        (flip_a_byte, "ckpt-3.data*", "ckpt-2"),
        (os.unlink, "ckpt-3.*", "ckpt-2"),
        (lambda path: os.truncate(path, 0), "ckpt-[23].index", "ckpt-1"),
        (lambda path: os.truncate(path, 0), "checkpoint", "ckpt-3"),
        (lambda path: os.truncate(path, 29), "checkpoint", "ckpt-3"),
    ],
)
def test_the_newest_whole_checkpoint(whole, tmp_path, damage, pattern, expected):
    folder = shutil.copytree(whole, tmp_path / "run")
    for path in list(folder.glob(pattern)):
        damage(path)

    recovery.make_newest(recovery.newest_whole(folder))

    assert tf.train.latest_checkpoint(str(folder)) == str(folder / expected)


def test_a_run_goes_on_from_before_a_truncated_checkpoint(source, whole, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "run")
    halve(next(folder.glob("ckpt-3.data*")))

    with pytest.raises(ValueError, match="cannot end at 6"):
        trained(source, folder, epochs=2)
    trained(source, folder, keep_checkpoints=2)

    stand_ins.assert_same_checkpoint(folder / "ckpt-3", whole / "ckpt-3")
    assert sorted(path.stem for path in folder.glob("*.index")) == ["ckpt-2", "ckpt-3"]


def test_so_does_a_remote_run(source, whole, tmp_path):
    remote = f"ram://{tmp_path.name}/run"
    tf.io.gfile.makedirs(remote)
    for path in filter(os.path.isfile, whole.iterdir()):
        with tf.io.gfile.GFile(f"{remote}/{path.name}", "wb") as file:
            file.write(path.read_bytes()[: 50 if path.name == "ckpt-3.index" else None])

    trained(source, remote)

    np.testing.assert_equal(
        model_load.get_model(load_path=remote).get_weights(),
        model_load.get_model(load_path=whole).get_weights(),
    )


def test_without_a_whole_checkpoint_nothing_is_changed(source, whole, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "run")
    for path in folder.glob("*.index"):
        halve(path)
    before = stand_ins.contents(folder)

    with pytest.raises(ValueError, match="damaged or missing: ckpt-3, ckpt-2, ckpt-1"):
        trained(source, folder)

    assert stand_ins.contents(folder) == before


def test_a_search_goes_on_from_before_a_truncated_state(source, tmp_path):
    searched(source, tmp_path, episodes=3, final_refit=False)
    table = (tmp_path / "amc.csv").read_text()

    for _ in range(2):  # The damaged state must not have replaced the whole one.
        halve(tmp_path / "search.npz")
        searched(source, tmp_path, episodes=3, final_refit=False)

        assert (tmp_path / "amc.csv").read_text() == table


def test_other_kernels_than_before_are_named(tmp_path, monkeypatch, caplog):
    for in_use in (True, True, False):
        assert not caplog.text
        monkeypatch.setattr(onednn, "in_use", lambda in_use=in_use: in_use)
        onednn.record(tmp_path)

    assert "was made with TF_ENABLE_ONEDNN_OPTS=1" in caplog.text
    assert onednn.recorded(tmp_path) is False
