"""Only like runs share a line."""

import dataclasses
import json

import keras
import pytest

from tests import stand_ins
from unitprune.experiments import eval_layer
from unitprune.reports import grouping, plots, records
from unitprune.reports.compare_table import Row
from unitprune.utils import files


@pytest.fixture(scope="module")
def sweeps(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweeps").resolve()

    def sweep(name, activation="relu", seed=1, **data):
        keras.utils.set_random_seed(seed)
        layers = keras.layers
        hidden = layers.Dense(4, activation, name="hidden")
        keras.Sequential(
            [keras.Input((8, 8, 1)), layers.Flatten(), hidden, layers.Dense(10)]
        ).save(model := root / f"{name}.keras")
        eval_layer.prune_layer_and_eval(
            "digits",
            [("norm", False)],
            model,
            "hidden",
            2,
            20,
            0.5,
            seed,
            outdir=root / name,
            data_options={**stand_ins.DATA, **data},
        )

    sweep("a")
    sweep("other_seed", seed=2)
    sweep("other_model", "tanh")
    sweep("other_data", scaling="unit")
    return root


def runs_by_line(paths):
    marks = plots.sweep_measurements(grouping.read_sweeps(paths), "test")
    lines = plots.summarize(marks, "loss")["hidden"]
    return {line.method: summary.runs for line, summary in lines.items()}


def test_seeds_are_averaged_but_not_models_or_data(sweeps):
    alike = [sweeps / name / "sweep.csv" for name in ("a", "other_seed")]

    assert runs_by_line(alike) == {"norm": 2}
    assert runs_by_line(records.find([sweeps], "sweep.csv")) == {
        "norm [a]": 2,
        "norm [other_data]": 1,
        "norm [other_model]": 1,
    }


def test_a_record_without_its_dataset_goes_by_the_weights(sweeps, tmp_path):
    for copy, name in (("a", "a"), ("b", "a"), ("c", "other_seed")):
        (tmp_path / copy).mkdir()
        record = json.loads((sweeps / name / "sweep.json").read_text())
        for curve in record["curves"].values():
            del curve["dataset"]
        files.write(tmp_path / copy / "sweep.json", json.dumps(record))
        files.write(
            tmp_path / copy / "sweep.csv", (sweeps / name / "sweep.csv").read_text()
        )
    paths = records.find([tmp_path], "sweep.csv")

    assert runs_by_line(paths) == {"norm [a]": 2, "norm [c]": 1}
    files.write(tmp_path / "c/sweep.json", files.to_json({"curves": {"x": {}}}, 1))
    with pytest.raises(ValueError, match=r"sweep\.json is damaged"):
        runs_by_line(paths)


@pytest.mark.parametrize(
    ("change", "methods"),
    [
        ("the model's weights", ["mine", "rand"]),
        ("the code of mine", ["mine [b]", "rand"]),
        ("the data", ["mine [b]", "rand [b]"]),
        ("the architecture", ["mine [b]", "rand [b]"]),
        ("exclude", ["mine [b]", "rand [b]"]),
    ],
)
def test_comparisons(tmp_path, change, methods):
    row = Row("mine", "uniform", "none", 0.5, 8, 100, 10, 1.0, 0.9)
    table = records.to_csv(Row, [row, dataclasses.replace(row, method="rand")])
    for name in "ab":
        (folder := tmp_path / name).mkdir()
        files.write(folder / "compare.csv", table)
        record = files.to_json({"made_from": {change: name}, "rows": []}, 1)
        files.write(folder / "compare.json", record)

    _, second = grouping.read_comparisons(records.find([tmp_path], "compare.csv"))

    assert [row.method for row in second] == methods
