"""The commands, each in a process of its own, as users run them."""

import sys

import keras
import pytest

from tests import stand_ins
from tests.stand_ins import command, execute
from unitprune import Plan
from unitprune.utils import files

UNITPRUNE = [sys.executable, "-m", "unitprune"]


def assert_clear_error(done, message):
    assert done.returncode == 1
    assert message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("words", [["--help"], ["train", "--help"], []])
def test_help_imports_nothing_slow(words):
    done = execute([sys.executable, "-X", "importtime", "-m", "unitprune", *words])

    assert done.returncode == 0 and "usage: unitprune" in done.stdout
    assert not any(f" {name}\n" in done.stderr for name in ("tensorflow", "numpy"))


def test_demo_and_plot(tmp_path):
    done = execute([*UNITPRUNE, "demo"], cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    assert not any(noise in done.stderr for noise in ("WARNING", ".cc:", ".py:"))
    lines = [line.split() for line in done.stdout.splitlines() if line]
    rows = {line[0]: line for line in lines}
    model = keras.saving.load_model(tmp_path / rows["Model:"][1])
    assert rows["Parameters"][2] == f"{model.count_params():,}"
    assert float(rows["Validation"][-2]) > 0.95 and float(rows["MACs"][-1]) < 0.5
    assert (tmp_path / rows["Plot:"][1]).read_bytes().startswith(b"\x89PNG")
    execute(
        [*UNITPRUNE, "plot", "unitprune-demo", "--output=a.pdf"],
        cwd=tmp_path,
        check=True,
    )
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")


def test_a_users_config_imports_a_scorer_beside_it(digits_run, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import gin, numpy\n@gin.register\ndef first(stats):\n  return "
        "numpy.arange(stats.width)\n"
    )
    lines = [
        "import mine",
        "include 'prune_all_layers_small_conv.gin'",
        "",
        "UnitPruner.pruning_method = @first",
        "prune_and_finetune_model.pruning_schedule = [('conv_1', 0.9)]",
        "prune_and_finetune_model.epochs = 1",
    ]
    (tmp_path / "my.gin").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    source = f"prune_and_finetune_model.model_dir='{digits_run}'"

    done = execute(
        command(
            "prune_all_layers", tmp_path / "out", source, config=tmp_path / "my.gin"
        )
    )

    assert done.returncode == 0, done.stderr
    assert "not found" not in done.stderr
    assert Plan.load(tmp_path / "out/plan.json").keep == {"conv_1": (28, 29, 30, 31)}
    assert "@first" in (tmp_path / "out/config.gin").read_text()


@pytest.mark.parametrize(
    ("name", "bindings", "config", "message"),
    [
        (
            "train",
            ["train_model.epoch=1"],
            None,
            "doesn't have a parameter named 'epoch'",
        ),
        ("train", ["train_model.dataset_name=digits"], None, "text needs quotes"),
        (
            "train",
            ["train_model.dataset_name='mnits'"],
            None,
            "Unknown dataset 'mnits'",
        ),
        ("train", [], "train_small", "Did you mean 'train_small_conv'"),
        (
            "eval_layer",
            [],
            "eval_layer_default",
            "missing: prune_layer_and_eval.model_dir",
        ),
        (
            "global_prune",
            ["prune_and_finetune_model.model_dir='no'"],
            None,
            "No checkpoint",
        ),
    ],
)
def test_errors_have_no_traceback(tmp_path, name, bindings, config, message):
    done = execute(command(name, tmp_path, *bindings, config=config))

    assert_clear_error(done, message)
    assert not stand_ins.contents(tmp_path)


def test_plot_without_results(tmp_path):
    assert_clear_error(
        execute([*UNITPRUNE, "plot", tmp_path]), "There is no sweep.csv or compare.csv"
    )


def test_a_second_process_is_refused_before_tensorflow_starts(tmp_path):
    arguments = command("train", tmp_path)

    with files.locked(tmp_path):
        done = execute([arguments[0], "-X", "importtime", *arguments[1:]])

    assert_clear_error(done, "is in use by another process")
    assert " tensorflow\n" not in done.stderr


def test_prune_then_export(digits_run, tmp_path):
    prune = [
        *UNITPRUNE,
        "prune",
        digits_run / "model.keras",
        "--data=digits",
        "--keep_macs=0.3",
    ]
    prune += [
        "--output=small.keras",
        "--report=r.html",
        "--plan=p.json",
        "--exclude=conv_1",
    ]

    done = execute([*prune, "--validation_data=digits"], cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    assert "is taken as logits" in done.stdout and "Validation accuracy" in done.stdout
    small = keras.saving.load_model(tmp_path / "small.keras")
    assert small.get_layer("conv_1").filters == 32
    plan = Plan.load(tmp_path / "p.json")
    assert small.get_layer("conv_2_rank").filters == plan.ranks["conv_2"]
    before = stand_ins.contents(tmp_path)
    assert_clear_error(execute(prune, cwd=tmp_path), "pass --overwrite")
    assert stand_ins.contents(tmp_path) == before

    export = [
        *UNITPRUNE,
        "export",
        "small.keras",
        "--output=m.tflite",
        "--int8",
        "--data=digits",
    ]
    done = execute(export, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert (tmp_path / "m.tflite").stat().st_size < (
        tmp_path / "small.keras"
    ).stat().st_size / 2
