import numpy as np
import pytest

from tests import stand_ins
from unitprune.experiments import prune_all_layers
from unitprune.models import model_load
from unitprune.training import loop, narrowing


def run(source, folder, epochs=3):
    return prune_all_layers.prune_and_finetune_model(
        [("conv_2", 0.5), ("dense_1", 0.1), ("conv_1", 0.8)],
        source,
        n_finetune=7,
        epochs=epochs,
        lr=0.01,
        checkpoint_interval=1,
        log_interval=7,
        outdir=folder,
        data_options=stand_ins.DATA,
    )


def test_the_narrow_copy_trains_as_the_masked_model_and_resumes(
    digits_run, tmp_path, monkeypatch
):
    widths, use = [], loop.Loop.use
    monkeypatch.setattr(narrowing, "_LEAST_MACS_SAVED", 0)
    monkeypatch.setattr(
        loop.Loop,
        "use",
        lambda self, m: (
            widths.append([m.get_layer(f"conv_{i}").filters for i in "12"])
            or use(self, m)
        ),
    )
    run(digits_run, tmp_path / "narrow")
    assert widths == [[32, 64], [32, 32], [8, 32]]

    for epochs in (2, 3):
        run(digits_run, tmp_path / "parts", epochs)
    monkeypatch.setattr(narrowing, "_LEAST_MACS_SAVED", np.inf)
    run(digits_run, tmp_path / "masked")

    stand_ins.assert_same_checkpoint(
        tmp_path / "narrow/ckpt-3", tmp_path / "parts/ckpt-3"
    )
    ours, theirs = (
        model_load.get_model(load_path=tmp_path / x) for x in ("narrow", "masked")
    )
    for a, b in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)
    logged = [
        np.array([*stand_ins.summaries(tmp_path / x)["test_loss"].values()])
        for x in ("narrow", "masked")
    ]
    assert logged[0] == pytest.approx(logged[1], abs=1e-3)
