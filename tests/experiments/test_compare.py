import concurrent.futures
import functools

import keras
import numpy as np
import pytest

import unitprune
from tests import stand_ins
from unitprune import data
from unitprune.experiments import compare, train
from unitprune.experiments.grid import executors, retraining
from unitprune.methods.planner import Planner
from unitprune.models import model_load
from unitprune.reports import plots, records
from unitprune.reports.compare_table import CorrelationRow, Row

SMALL = {"scorers": ["norm"], "repairs": ["mean"], "seeds": [1]}


@pytest.fixture(scope="module")
def networks(digits_run, tmp_path_factory):
    other = tmp_path_factory.mktemp("digits") / "other"
    stand_ins.train_digits(other, epochs=4, lr=0.05, seed=9)
    return [digits_run, other]


def run(source, outdir, **settings):
    settings = {
        "scorers": ["reconstruction", ("lamp", "global"), ("rand", "uniform")],
        "repairs": ["none", "refit"],
        "budgets": [0.2],
        "seeds": [1, 2],
        **settings,
    }
    path = compare.compare_methods(
        source, outdir=outdir, data_options={"val_size": 200}, **settings
    )
    return records.read(Row, path)


def test_a_comparison_at_equal_macs(digits_run, tmp_path, monkeypatch):
    rows = run(digits_run, tmp_path)

    whole, *pruned = rows
    assert (whole.method, whole.keep_macs, whole.macs) == ("unpruned", 1, 1_330_432)
    assert len(pruned) == 12
    assert all(0.98 <= row.macs / (0.2 * whole.macs) <= 1 for row in pruned)
    losses = {(row.method, row.repair, row.seed): row.test_loss for row in rows}
    for method in ("reconstruction", "lamp", "rand"):
        assert losses[method, "refit", 1] < losses[method, "none", 1]
    assert losses["rand", "none", 1] != losses["rand", "none", 2]
    plots.plot_comparisons([rows], tmp_path / "compare.png")
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")

    monkeypatch.delattr(Planner, "cut")
    assert run(digits_run, tmp_path) == rows
    before = stand_ins.contents(tmp_path)
    with pytest.raises(ValueError, match="the model's weights changed"):
        run(digits_run / "ckpt-2", tmp_path)
    assert stand_ins.contents(tmp_path) == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"budgets": [0.0001]}, "cannot be reached"),
        ({"scorers": [("lamp", "all")]}, "Unknown allocation"),
        ({"scorers": ["bn_scale"]}, "needs a batch norm"),
        ({"seeds": 3}, "must be a list"),
        ({"finetune_epochs": [-1]}, "at least 0"),
        ({"retrainings": ["scratch"]}, "Add a length"),
        ({"retrainings": ["again"]}, "Unknown retraining"),
        ({"executor": 2}, "must be a `concurrent.futures.Executor`"),
        ({"optimizer": "adamz"}, "Cannot make `optimizer`"),
    ],
)
def test_bad_settings(digits_run, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        run(digits_run, tmp_path, **settings)


def test_the_whole_grid_and_its_growth(networks, tmp_path, monkeypatch):
    grid = {
        **SMALL,
        "budgets": [0.05],
        "repairs": ["none", "mean"],
        "allocations": ["uniform", "global"],
    }
    first = run(networks[:1], tmp_path, **grid)

    rows = run(networks, tmp_path, **grid, finetune_epochs=[0, 1], lr=0.05)

    assert set(first) < set(rows) and len(rows) == 2 * (1 + 2 * 2 * 2)
    assert [x.network for x in rows if x.method == "unpruned"] == list(
        map(str, networks)
    )
    by_cell = {(x.network, x.allocation, x.repair, x.finetune_epochs): x for x in rows}
    for row in (x for x in rows if x.finetune_epochs):
        one_shot = by_cell[row.network, row.allocation, row.repair, 0]
        assert row.test_loss < one_shot.test_loss and row.macs == one_shot.macs
    row = rows[-1]
    narrow = unitprune.apply_plan(
        model_load.get_model(load_path=row.network), tmp_path / row.plan
    )
    assert narrow.count_params() == row.params

    monkeypatch.delattr(Planner, "cut")
    assert run(networks, tmp_path, **grid, finetune_epochs=[0, 1], lr=0.05) == rows
    with pytest.raises(ValueError, match=r"`finetune for 1 epoch\(s\)` was"):
        run(networks, tmp_path, **grid, finetune_epochs=[1], lr=0.1)


def test_what_each_retraining_starts_from(digits_run, tmp_path, monkeypatch):
    starts = []

    def remember(structure, *unused):
        starts.append(structure.model.get_layer("conv_1").kernel.numpy())

    monkeypatch.setattr(retraining, "train", remember)
    kinds = ["finetune", "scratch", "rewind"]

    _, *rows = run(digits_run, tmp_path, **SMALL, finetune_epochs=1, retrainings=kinds)

    assert [(x.retraining, x.repair) for x in rows] == list(
        zip(kinds, ["mean", "none", "none"], strict=True)
    )
    trained, initial = (
        unitprune.apply_plan(
            keras.saving.load_model(digits_run / name), tmp_path / rows[0].plan
        )
        .get_layer("conv_1")
        .kernel.numpy()
        for name in ("model.keras", "initial.keras")
    )
    np.testing.assert_array_equal(starts[0], trained)
    np.testing.assert_array_equal(starts[2], initial)
    assert starts[1].shape == trained.shape and starts[1].std() > 0.05
    assert abs(np.corrcoef(starts[1].ravel(), initial.ravel())[0, 1]) < 0.3


def test_correlations_are_those_of_the_public_call(digits_run, tmp_path):
    run(digits_run, tmp_path, **{**SMALL, "scorers": ["abs_rs"]}, correlations=True)

    (row,) = records.read(CorrelationRow, tmp_path / "correlations.csv")
    examples = data.get_datasets("digits", val_size=200, seed=1)[2]
    model = model_load.get_model(load_path=digits_run)
    expected = unitprune.oracle_correlations(model, examples, ["abs_rs"])["abs_rs"]
    assert (row.within_layers, row.overall) == pytest.approx(expected, abs=1e-3)


def test_unlike_networks_are_refused_before_any_cell(digits_run, tmp_path):
    x, y = np.zeros((40, 8, 8), np.uint8), np.arange(40) % 10
    np.savez(tmp_path / "own.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    options = {"model_options": {"model_arch_name": "digits_conv"}, "epochs": 1}
    train.train_model(tmp_path / "own.npz", outdir=tmp_path / "own", **options)
    lone = tmp_path / "lone.keras"
    lone.write_bytes((digits_run / "model.keras").read_bytes())
    rewind = {"finetune_epochs": 1, "retrainings": ["rewind"], "dataset_name": "digits"}

    for networks, settings, message in (
        ([digits_run, tmp_path / "own"], {}, "on digits .* on own.npz"),
        ([digits_run, digits_run / "model.keras"], {}, "have the same weights"),
        (lone, rewind, "Rewinding needs"),
    ):
        with pytest.raises(ValueError, match=message):
            run(networks, tmp_path / "grid", **SMALL, **settings)
        assert not (tmp_path / "grid" / "compare.csv").exists()


def test_threads_give_the_rows_of_one_process(digits_run, tmp_path):
    grid = {**SMALL, "scorers": ["norm", "rand"], "finetune_epochs": [0, 1]}

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        rows = run(digits_run, tmp_path / "pool", **grid, executor=pool)

    assert rows == run(digits_run, tmp_path / "here", **grid)


class Breaking(concurrent.futures.ThreadPoolExecutor):
    """Loses the jobs in `doomed`, each as often as it is listed."""

    def __init__(self, doomed):
        super().__init__(1)
        self.doomed = doomed

    def submit(self, function, parcel, job):
        if job in self.doomed:
            self.doomed.remove(job)
            raise concurrent.futures.BrokenExecutor("A worker died.")
        return super().submit(function, parcel, job)


def test_a_lost_job_is_submitted_again_and_stops_no_other():
    once = functools.partial(Breaking, [-2])
    assert dict(executors.results(abs, [-1, -2], once)) == {-1: 1, -2: 2}

    done = []
    with pytest.raises(OSError, match=r"1 cell\(s\) were lost.*All others are saved"):
        done.extend(executors.results(abs, [-1, -2, -3], Breaking([-2] * 9)))
    assert sorted(done) == [(-3, 3), (-1, 1)]


def test_a_refusal_on_a_worker_is_raised_after_the_other_jobs():
    done = []
    with pytest.raises(ValueError, match="invalid literal"):
        done.extend(executors.results(int, ["x", "2"], Breaking([])))
    assert done == [("2", 2)]
