import pytest

from tests import stand_ins
from unitprune.experiments import compare
from unitprune.methods.planner import Planner
from unitprune.reports import plots, records
from unitprune.reports.compare_table import Row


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

    assert len(rows) == 12 and all(
        0.98 <= row.macs / (0.2 * 1_330_432) <= 1 for row in rows
    )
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
    ],
)
def test_bad_settings(digits_run, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        run(digits_run, tmp_path, **settings)
