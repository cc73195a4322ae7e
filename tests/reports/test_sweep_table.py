import dataclasses

import numpy as np
import pytest
from PIL import Image

from unitprune.reports import plots, sweep_table
from unitprune.reports.sweep_table import Point


def curve(losses, seed=8, layer="conv_1", counts=(0, 5)):
    return [
        Point(layer, "norm", "mean", 100, seed, 10, count, 0.5, 0.9, loss, 0.8)
        for count, loss in zip(counts, losses, strict=True)
    ]


def read(tmp_path, text):
    (tmp_path / "sweep.csv").write_bytes(text.encode())
    return sweep_table.read([tmp_path, tmp_path / "sweep.csv"])


POINTS = curve([1.0, 2.25])
TEXT = sweep_table.to_csv(POINTS)


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        "\n" + TEXT.replace("\n", "\n,,\n\n"),
        TEXT.replace(",", ", "),
        TEXT.replace(",", ";"),
        TEXT.replace(",", "\t"),
        TEXT.replace("test_loss", "Test Loss"),
    ],
)
def test_a_resaved_table_reads_the_same(tmp_path, text):
    assert read(tmp_path, text) == [POINTS]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "first line"),
        (TEXT.replace("seed", "sead"), "does not for: seed"),
        (
            TEXT.replace("2.25", '"2,25"'),
            "Line 3 .* `test_loss` must be a plain number",
        ),
        (TEXT.replace("2.25", "nan"), "plain number"),
        (TEXT.replace("0.5,1\n", "0.5,2\n"), "format version 2"),
        (TEXT.splitlines()[0], "no points"),
    ],
)
def test_a_damaged_table_is_explained(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("name", ["=1+1", "@x", "'quoted", 'a,"b"'])
def test_names_stay_text(tmp_path, name):
    points = [dataclasses.replace(POINTS[0], layer=name)]
    text = sweep_table.to_csv(points)

    assert text.splitlines()[1][0] not in "=@" and read(tmp_path, text) == [points]


def test_mean_and_spread_over_seeds_and_files():
    sweeps = [curve([1, 2]) + curve([3, 4], seed=9), curve([2, 10], counts=(0, 8))]

    (summary,) = plots.summarize(plots.sweep_measurements(sweeps, "test"), "loss")[
        "conv_1"
    ].values()

    assert summary.runs == 3 and summary.x.tolist() == [0, 0.5, 0.8]
    assert summary.mean == pytest.approx([2, 13 / 3, 10])
    assert summary.spread == pytest.approx([1, np.std([2, 4, 7], ddof=1), 0])


def test_png_and_pdf_with_a_panel_for_each_layer(tmp_path):
    layers = [curve([1, 2], layer=name) for name in ("a", r"$\not_math$")]

    plots.plot_sweeps(layers[:1], tmp_path / "one.png")
    plots.plot_sweeps(layers, tmp_path / "two.png")
    plots.plot_sweeps(layers, tmp_path / "two.PDF", "train")

    one, two = (Image.open(tmp_path / f"{name}.png").width for name in ("one", "two"))
    assert two > one and (tmp_path / "two.PDF").read_bytes().startswith(b"%PDF")
    with pytest.raises(ValueError, match=r"\.png or \.pdf"):
        plots.plot_sweeps(layers, tmp_path / "two.txt")
