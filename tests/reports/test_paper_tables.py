import csv
import dataclasses
import io

import pytest

from unitprune.reports import paper_tables, plots
from unitprune.reports.compare_table import CorrelationRow, Row


def row(method, network, accuracy, seed=8, **changes):
    made = Row(method, "uniform", "mean", 0.5, seed, 10, 10, 1.0, accuracy, network)
    if method == "unpruned":
        changes = {"allocation": "none", "repair": "none", "keep_macs": 1.0}
    return dataclasses.replace(made, **changes)


ROWS = [
    row(method, network, accuracy)
    for method, accuracies in {
        "norm": (0.70, 0.80, 0.90),
        "my_own": (0.71, 0.82, 0.93),
        "unpruned": (0.90, 0.92, 0.94),
    }.items()
    for network, accuracy in zip("abc", accuracies, strict=True)
]


def tidy(tables, baseline=None):
    text = paper_tables.accuracies(tables, baseline).text(".csv")
    names = "runs", "accuracy", "accuracy_sd", "difference", "difference_sd"
    return {
        line["method"]: [line[name] for name in names if line.get(name)]
        for line in csv.DictReader(io.StringIO(text))
    }


def test_means_sample_deviations_and_paired_differences():
    assert tidy([ROWS], "norm") == {
        "unpruned": ["3", "92.0", "2.0"],
        "norm": ["3", "80.0", "10.0"],
        "my_own": ["3", "82.0", "11.0", "2.0", "1.0"],
    }
    assert tidy([ROWS], "unpruned")["norm"][3:] == ["-12.0", "8.0"]


def test_a_run_is_a_network_unless_there_is_only_one():
    first = [row("norm", "a", 0.6, seed=1), row("norm", "a", 0.8, seed=2)]

    assert tidy([first])["norm"] == ["2", "70.0", "14.1"]
    assert tidy([first, [row("norm", "b", 0.9)]])["norm"] == ["2", "80.0", "14.1"]
    assert tidy([first[:1]])["norm"] == ["1", "60.0"]


def test_only_like_cells_are_paired():
    rows = [
        row("norm", "a", 0.5),
        row("norm", "a", 0.1, allocation="global"),
        row("norm", "a", 0.2, finetune_epochs=1, retraining="finetune"),
        row("same", "a", 0.6),
        row("deeper", "a", 0.6, keep_macs=0.25),
    ]

    found = tidy([rows], "norm")

    assert (found["same"], found["deeper"]) == (["1", "60.0", "10.0"], ["1", "60.0"])
    with pytest.raises(ValueError, match="Did you mean 'norm'"):
        tidy([rows], "nrom")


def test_names_stay_text_in_every_format():
    table = paper_tables.accuracies([[*ROWS, row("=a|b_<c>&", "a", 0.5)]], "my_own")

    assert "\n'=a|b_<c>&," in table.text(".csv")
    assert r"=a\|b\_\<c\>\&" in table.text(".md") and "| my_own " in table.text(".md")
    latex = " ".join(table.text(".tex").split())
    assert r"norm & 80.0 $\pm$ 10.0 & $-$2.0 $\pm$ 1.0 \\" in latex
    assert r"my\_own" in latex and r"50\% of MACs" in latex and r"\&" in latex


def test_correlations():
    rows = [CorrelationRow("norm", n, 8, x, 2 * x) for n, x in (("a", 0.1), ("b", 0.3))]

    assert paper_tables.correlations([rows]).wide[1] == [
        "norm",
        "0.20 ± 0.14",
        "0.40 ± 0.28",
    ]


def test_a_figure_is_fit_for_a_paper(tmp_path, monkeypatch):
    plots.plot_comparisons([ROWS], tmp_path / "figure.pdf")
    content = (tmp_path / "figure.pdf").read_bytes()
    assert b"/FontFile2" in content and b"/Type3" not in content

    figures = []
    monkeypatch.setattr(plots, "save", lambda draw, path: figures.append(draw()))
    plots.plot_comparisons([ROWS], "unused.png")
    first, second, unpruned = figures[0].axes[1].lines
    assert unpruned.get_ydata() == pytest.approx([92, 92])
    assert first.get_marker() != second.get_marker()
    assert first.get_linestyle() != second.get_linestyle()
