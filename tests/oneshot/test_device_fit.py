"""Budgets in bytes, checked on the exported file in TensorFlow Lite Micro."""

import re
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers

import unitprune
from tests import stand_ins, zoo
from unitprune import exporting
from unitprune.backend import micro
from unitprune.methods.planner import Planner
from unitprune.utils import checks

runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
pytestmark = pytest.mark.usefixtures("brief_timings")

IMAGES = np.random.default_rng(0).normal(size=(200, 16, 16, 3)).astype("f")
FOR_DEVICE = {"int8": True, "integer_io": True, "batch_size": 1}


def network():
    """Its peak of RAM is at the start, and its weights are at the end."""
    inputs = keras.Input((16, 16, 3))
    x = zoo.conv(32, "wide", activation="relu")(inputs)
    x = layers.MaxPooling2D(4, name="pool")(
        zoo.conv(32, "second", activation="relu")(x)
    )
    x = layers.Dense(48, "relu", name="heavy")(layers.Flatten()(x))
    return keras.Model(inputs, layers.Dense(3)(x))


def prune(model=None, data=IMAGES, **options):
    return unitprune.prune(model or network(), data, verbose=False, **options)


def assert_fits(result, folder, max_flash=None, max_ram=None, data=IMAGES):
    content = exporting.export(
        result.model, folder / "m.tflite", data=data, **FOR_DEVICE
    ).path.read_bytes()
    after = result.report.after
    assert len(content) == after.flash <= (max_flash or np.inf)
    assert after.ram <= (max_ram or np.inf)
    runtime.Interpreter.from_bytes(content, arena_size=after.ram).invoke()
    return max(after.flash / (max_flash or np.inf), after.ram / (max_ram or np.inf))


@pytest.mark.parametrize(
    "limits",
    [
        {"max_flash": 20_000},
        {"max_ram": 14_000},
        {"max_flash": 22_000, "max_ram": 15_000},
    ],
)
def test_the_binding_budget_is_used(tmp_path, limits):
    result = prune(**limits)

    assert assert_fits(result, tmp_path, **limits) > 0.9
    if "max_flash" not in limits:  # Only the layers at the peak are cut.
        assert result.model.get_layer("heavy").units == 48
    assert "bytes of flash" in str(result) and "RAM (bytes, int8)" in str(result)


def test_a_regression_on_a_table(tmp_path):
    x = np.random.default_rng(0).normal(500, 100, (300, 6)).astype("f")
    normalization = layers.Normalization()
    normalization.adapt(x)
    hidden = [layers.Dense(96, "relu") for _ in range(2)]
    model = zoo.chain((6,), normalization, *hidden, layers.Dense(1))

    result = prune(model, x, max_flash="10KB", outputs="regression")

    assert assert_fits(result, tmp_path, 10_240, data=x) > 0.9


@pytest.mark.parametrize("share", [0.95, 0.1])
def test_with_another_budget(tmp_path, share):
    result = prune(max_ram=14_000, keep_params=share)

    assert_fits(result, tmp_path, max_ram=14_000)
    assert result.report.after.params <= share * result.report.before.params


@pytest.mark.parametrize(
    ("name", "layer"), [("max_ram", "wide"), ("max_flash", r"\w+")]
)
def test_an_unreachable_budget_is_refused_before_the_analysis(name, layer, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(Planner, "choose")
        with pytest.raises(
            ValueError, match=f"`{name}=2000` cannot.*'{layer}'"
        ) as caught:
            prune(**{name: 2000})

    least = int(re.search(r"least is ([\d,]+)", str(caught.value))[1].replace(",", ""))
    assert getattr(prune(**{name: least}).report.after, name[4:]) <= least


def test_without_the_runtime_ram_is_an_estimate_that_suffices(monkeypatch):
    measured = exporting.memory_needs(network())
    monkeypatch.setattr(micro, "is_installed", lambda: False)

    estimated = exporting.memory_needs(network())

    assert measured.ram <= estimated.ram < 1.15 * measured.ram
    assert "estimate" in str(estimated) and "estimate" not in str(measured)
    assert "an estimated" in str(prune(keep_macs=0.9, memory=True))


def test_max_width():
    alone = prune(max_width={"heavy": 5, "wide": 100})
    both = prune(max_width={"heavy": 5}, keep_macs=0.5)

    assert list(alone.plan.keep) == ["heavy"] and not alone.plan.ranks
    assert alone.model.get_layer("heavy").units == 5
    assert both.model.get_layer("heavy").units <= 5
    assert both.report.after.macs <= 0.5 * both.report.before.macs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_flash": 0.5}, "must be bytes"),
        ({"max_ram": "lots"}, "must be bytes"),
        ({"max_width": 8}, "must map"),
        ({"max_width": {"heavi": 8}}, "Did you mean 'heavy'"),
        ({"max_width": {"heavy": 0}}, "at least 1"),
        ({"max_width": {"heavy": 8}, "exclude": "heavy"}, "may not be edited"),
        ({"max_flash": 9000, "keep_macs": 0.5, "speedup": 2}, "exactly one budget"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        prune(**options)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("64KB", 65536),
        (" 64 kib", 65536),
        ("1.5M", 1572864),
        ("60,000", 60000),
        ("60_000B", 60000),
    ],
)
def test_bytes_as_people_type_them(text, count):
    assert checks.byte_count("max_flash", text) == count


@pytest.mark.parametrize(("suffix", "compiler"), [("c", "cc"), ("cc", "c++")])
def test_the_job_of_the_docs_ends_in_a_c_array(tmp_path, suffix, compiler):
    def run(*words):
        done = stand_ins.execute(
            [sys.executable, "-m", "unitprune", *words], cwd=tmp_path
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    network().save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", IMAGES)
    assert "bytes of flash" in run("inspect", "model.keras", "--memory")
    budgets = "--max_flash=30KB", "--max_ram=18KB"
    run("prune", "model.keras", "--data=x.npy", *budgets, "--output=small.keras")
    flags = "--int8", "--integer_io", "--batch_size=1", f"--c_array=my model.{suffix}"
    run("export", "small.keras", "--data=x.npy", *flags, "--output=m.tflite")
    (tmp_path / "main.c").write_text(
        "#include <stdio.h>\n"
        "extern const unsigned char g_my_model[];\n"
        "extern const char g_my_model_operators[];\n"
        "extern const unsigned g_my_model_len, g_my_model_arena_size;\n"
        "int main(void) {\n"
        '  printf("%u %s\\n", g_my_model_arena_size, g_my_model_operators);\n'
        "  return !fwrite(g_my_model, 1, g_my_model_len, stdout);\n"
        "}\n"
    )

    strict = "-Wall", "-Werror", "-c", f"my model.{suffix}", "-o", "model.o"
    subprocess.run([compiler, *strict], cwd=tmp_path, check=True)
    subprocess.run(["cc", "main.c", "model.o", "-o", "main"], cwd=tmp_path, check=True)

    line, _, content = subprocess.check_output(tmp_path / "main").partition(b"\n")
    arena, *operators = line.decode().split()
    assert content == (tmp_path / "m.tflite").read_bytes() and len(content) <= 30 * 1024
    assert {"CONV_2D", "FULLY_CONNECTED"} <= set(operators) and int(arena) <= 18 * 1024
    runtime.Interpreter.from_bytes(content, arena_size=int(arena)).invoke()
