import logging
import os

# Two test processes share the machine, and their models are tiny.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import gin
import pytest

from unitprune.cli import startup

# The commands' kernels, so that the tests compute alike on every processor.
startup.choose_kernels()

import keras  # noqa: E402

from tests import stand_ins  # noqa: E402


@pytest.fixture(autouse=True)
def fresh_state():
    keras.utils.set_random_seed(0)
    yield
    gin.clear_config()
    # A command that has run in this process would hide later logs from `caplog`.
    logger = logging.getLogger("unitprune")
    logger.handlers.clear()
    logger.setLevel(logging.NOTSET)
    logger.propagate = True


@pytest.fixture
def brief_timings(monkeypatch):
    monkeypatch.setattr("unitprune.methods.evaluation.assessment._TIMING_SECONDS", 0)


@pytest.fixture(scope="session")
def digits_run(tmp_path_factory):
    """A finished training run. Tests that change it must copy it first."""
    folder = tmp_path_factory.mktemp("digits") / "run"
    stand_ins.train_digits(folder, epochs=4, checkpoint_every_n_epoch=2, lr=0.05)
    return folder


@pytest.fixture(scope="session")
def tfds_dir(tmp_path_factory):
    """Small prepared TFDS datasets under the real ones' names."""
    return stand_ins.write_tfds(tmp_path_factory.mktemp("tfds"))
