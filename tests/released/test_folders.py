"""What version 0.1.0 stored must open, and resume to the end that it reached itself."""

import json
import pathlib
import shutil
import zipfile

import keras
import numpy as np
import pandas as pd
import pytest

import unitprune
from tests import stand_ins
from tests.released import cases
from unitprune import amc
from unitprune.models import model_load
from unitprune.reports import grouping

RUNS = (cases.trained, cases.with_recipe, cases.by_layer, cases.by_unit)
TABLES = {
    cases.sweep: "sweep.csv",
    cases.search: "amc.csv",
}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    root = tmp_path_factory.mktemp("released")
    with zipfile.ZipFile(pathlib.Path(__file__).with_name("folders.zip")) as archive:
        archive.extractall(root)
    return root


def resume(run, released, name, tmp_path):
    folder = shutil.copytree(released / name, tmp_path / "run")
    run(released / "source.keras", folder)
    return folder


def assert_same_weights(model, expected):
    """To rounding, and without batch norm's statistics, which 0.1.0 did not refit."""
    pairs = zip(model.trainable_weights, expected.trainable_weights, strict=True)
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)


def assert_same_table(path, expected):
    pd.testing.assert_frame_equal(pd.read_csv(path), pd.read_csv(expected), atol=1e-3)


@pytest.mark.parametrize("run", RUNS)
def test_an_interrupted_run_resumes(released, tmp_path, caplog, run):
    finished = released / run.__name__ / "finished"
    caplog.set_level("INFO", "unitprune")

    folder = resume(run, released, f"{run.__name__}/interrupted", tmp_path)

    assert f"Resuming from {folder / 'ckpt-1'}" in caplog.text
    for name in (".", "model.keras"):
        assert_same_weights(
            *(model_load.get_model(load_path=x / name) for x in (folder, finished))
        )


@pytest.mark.parametrize("run", RUNS)
def test_a_finished_run_keeps_its_results(released, tmp_path, run):
    finished = released / run.__name__ / "finished"
    folder = shutil.copytree(finished, tmp_path / "run")

    outcome = run(released / "source.keras", folder)

    results = json.loads((finished / "results.json").read_text())
    assert (outcome.test_loss, outcome.macs) == (results["test_loss"], results["macs"])
    for name in ("model.keras", "plan.json", "results.json", "ckpt-2.index"):
        assert (folder / name).read_bytes() == (finished / name).read_bytes()


@pytest.mark.parametrize("start", ["interrupted", "finished"])
def test_a_comparison_is_completed_at_version_2(released, tmp_path, start):
    earlier, finished = (
        pd.read_csv(released / "comparison" / name / "compare.csv").drop(
            columns="version"
        )
        for name in (start, "finished")
    )

    folder = resume(cases.comparison, released, f"comparison/{start}", tmp_path)

    table = pd.read_csv(folder / "compare.csv")
    assert table.method[0] == "unpruned" and set(table.version) == {2}
    assert set(table.network) == {str(released / "source.keras")}
    pruned = table[finished.columns][1:].reset_index(drop=True)
    pd.testing.assert_frame_equal(pruned[: len(earlier)], earlier, check_exact=True)
    pd.testing.assert_frame_equal(pruned, finished, atol=1e-3)


@pytest.mark.parametrize("start", ["interrupted", "finished"])
@pytest.mark.parametrize(("run", "table"), TABLES.items())
def test_results_are_completed(released, tmp_path, run, table, start):
    earlier = (released / run.__name__ / start / table).read_text()

    folder = resume(run, released, f"{run.__name__}/{start}", tmp_path)

    assert (folder / table).read_text().startswith(earlier)
    assert_same_table(folder / table, released / run.__name__ / "finished" / table)


def test_a_stochastic_ranking_resumes_as_l1_rank(released, tmp_path):
    def search(source, outdir):
        cases.search(source, outdir, pruning_method="l1-rank")

    folder = resume(search, released, "stochastic_search/interrupted", tmp_path)

    finished = released / "stochastic_search/finished"
    assert_same_table(folder / "amc.csv", finished / "amc.csv")
    with pytest.raises(ValueError, match="Choose from: l1-rank"):
        cases.stochastic_search(released / "source.keras", folder)


def test_results_open(released):
    before = stand_ins.contents(released)
    search = released / "search/finished"

    (points,) = grouping.read_sweeps([released / "sweep/finished/sweep.csv"])
    (rows,) = grouping.read_comparisons([released / "comparison/finished/compare.csv"])
    model, _ = amc.load_checkpoint(search / "BEST_adc_episode_000.npz")

    assert {point.method for point in points} == set(cases.SCORERS)
    assert [row.method for row in rows] == ["reconstruction", "lamp"]
    assert (
        unitprune.analyze(model).macs == pd.read_csv(search / "amc.csv").total_macs[0]
    )
    assert stand_ins.contents(released) == before


def test_a_plan_applies(released):
    model = keras.saving.load_model(released / "source.keras")

    narrow = unitprune.apply_plan(model, released / "plan.json")

    np.testing.assert_array_equal(
        narrow.get_layer("conv").kernel,
        np.delete(model.get_layer("conv").kernel.numpy(), [1, 4], axis=-1),
    )


@pytest.mark.filterwarnings("ignore:.*sparsity of")
def test_a_recipes_state_resumes(released):
    models, epochs = [], []
    for name in ("state-1.npz", "state-2.npz"):
        model = cases.compiled(keras.saving.load_model(released / "source.keras"))
        callback = cases.recipe_callback()
        epochs.append(callback.load(released / name, model))
        cases.fit(model, callback, epochs=2, initial_epoch=epochs[-1])
        models.append(model)

    assert epochs == [1, 2]
    assert_same_weights(*models)
