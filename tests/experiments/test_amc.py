import argparse
import json

import keras
import numpy as np
import pandas as pd
import pytest

import unitprune
from tests import stand_ins
from unitprune import amc
from unitprune.cli import plot
from unitprune.experiments.amc import search_widths
from unitprune.utils import files


def search(source, folder, **settings):
    usual = {"target_density": 0.4, "episodes": 8, "data_options": stand_ins.DATA}
    return search_widths(source, outdir=folder, **{**usual, **settings})


@pytest.fixture(scope="module")
def done(digits_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("amc")
    return folder, search(digits_run, folder)


def test_the_results(done):
    folder, outcome = done
    table = pd.read_csv(folder / "amc.csv")
    best = table.loc[table.reward.idxmax()]
    improved = table.reward > table.reward.cummax().shift(fill_value=-1)
    model, plan = amc.load_checkpoint(folder / best.ckpt_name)
    requested = stand_ins.summaries(folder)["Performance/Validation/requested_action"]

    assert (
        list(table.episode)
        == list(pd.read_csv(folder / "ft_top1.csv").episode)
        == [*range(8)]
    )
    assert table.normalized_macs.max() <= 40
    names = [f"BEST_adc_episode_{i:03d}.npz" for i in table.episode[improved]]
    assert (
        list(table.ckpt_name.dropna())
        == names
        == sorted(p.name for p in folder.glob("*adc*"))
    )
    assert plan == unitprune.Plan.load(folder / "plan.json")
    final = keras.models.load_model(outcome.model_path)
    assert (
        unitprune.analyze(model).macs
        == unitprune.analyze(final).macs
        == best.total_macs
    )
    assert outcome.test_accuracy > 0.85
    raw = np.ravel([json.loads(x) for x in table.agent_action_history])
    np.testing.assert_allclose(list(requested.values()), raw, rtol=1e-6)


def test_a_search_that_stops_anywhere_resumes_to_the_same_end(
    done, digits_run, tmp_path, monkeypatch
):
    write, left = files.write, iter([5, 9, 4, 99999])

    def dying(path, content):
        nonlocal writes
        if (writes := writes - 1) < 0:
            raise KeyboardInterrupt
        write(path, content)

    monkeypatch.setattr(files, "write", dying)
    for _ in range(3):
        writes = next(left)
        with pytest.raises(KeyboardInterrupt):
            search(digits_run, tmp_path)
    writes = next(left)
    search(digits_run, tmp_path)

    for name in ("amc.csv", "ft_top1.csv", "plan.json", "results.json"):
        assert (tmp_path / name).read_text() == (done[0] / name).read_text()


def test_other_settings_are_refused(done, digits_run):
    before = stand_ins.contents(done[0])

    with pytest.raises(ValueError, match=r"`target_density` was 0\.4 and is now 0\.5"):
        search(digits_run, done[0], target_density=0.5)
    with pytest.raises(ValueError, match="has 8 episodes"):
        search(digits_run, done[0], episodes=4)
    with pytest.raises(ValueError, match="from a training run"):
        search(digits_run, digits_run)
    assert stand_ins.contents(done[0]) == before


def test_fine_tuning_in_episodes_and_at_the_end(digits_run, tmp_path):
    settings = {"num_ft_epochs": 1, "finetune_epochs": 1, "save_chkpts": True}

    outcome = search(digits_run, tmp_path, agent="random", episodes=2, **settings)

    row = pd.read_csv(tmp_path / "ft_results.csv").iloc[0]
    assert (row.top1, row.macs) == (
        pytest.approx(100 * outcome.test_accuracy),
        outcome.macs,
    )
    assert len(list(tmp_path.glob("*adc_episode*"))) == 2
    assert len(json.loads(pd.read_csv(tmp_path / "ft_top1.csv").ft_top1_list[1])) == 1


def test_the_plot(done, tmp_path):
    path = tmp_path / "amc.png"

    plot._run(argparse.Namespace(folders=[done[0]], output=path, split="test"))

    assert path.read_bytes().startswith(b"\x89PNG")
