import importlib
import pickle
import shutil

import gin
import keras
import numpy as np
import pytest

from tests import stand_ins, zoo
from unitprune import data, pruner
from unitprune.experiments import eval_layer
from unitprune.methods.sweeps import CutEvaluator
from unitprune.models import model_load
from unitprune.reports import sweep_table

PICKLE = "100-conv_2-abs_mrs-True.pickle"
METHODS = [("abs_mrs", True), ("rand", False), ("reconstruction", "refit")]


def sweep(run, outdir, data=None, **settings):
    defaults = {
        "pruning_methods": METHODS,
        "l_name": "conv_2",
        "n_exps": 4,
        "val_size": 100,
        "max_pruning_fraction": 0.95,
    }
    options = {"eval_size": 80, **(data or {})}
    return eval_layer.prune_layer_and_eval(
        model_dir=run, outdir=outdir, data_options=options, **{**defaults, **settings}
    )


@pytest.fixture(scope="module")
def swept(digits_run, tmp_path_factory):
    return sweep(digits_run, tmp_path_factory.mktemp("sweep")).parent


def test_counts():
    assert eval_layer.sweep_counts(10, 0.95, 4) == [0, 3, 6, 9]
    assert eval_layer.sweep_counts(2, 0.5, 3) == [0, 0, 1]
    assert eval_layer.sweep_counts(100, 0.29, 2) == [0, 29]


@pytest.mark.parametrize(("method", "is_bp"), METHODS)
def test_each_point_is_what_pruning_a_fresh_copy_gives(
    digits_run, swept, method, is_bp
):
    _, _, val, test, val2 = data.get_datasets("digits", val_size=100, eval_size=80)
    expected = []
    for count in (0, 20, 40, 60):
        model = model_load.get_model(load_path=digits_run)
        pruner.UnitPruner(model, val, method, is_bp).prune_layer(
            "conv_2", 0, count or None
        )
        expected.append([])
        for ((x, y),) in (val2, test):
            logits = model(x).numpy()
            loss = keras.losses.sparse_categorical_crossentropy(y, logits, True)
            expected[-1] += [np.mean(loss), np.mean(logits.argmax(-1) == y)]

    stored = pickle.loads((swept / f"100-conv_2-{method}-{is_bp}.pickle").read_bytes())

    assert type(stored) is tuple and {type(x) for xs in stored for x in xs} == {float}
    np.testing.assert_allclose(stored, np.transpose(expected), rtol=1e-4)
    (points,) = sweep_table.read([swept])
    rows = [(p.count, p.test_loss) for p in points if p.method == method]
    assert rows == list(zip((0, 20, 40, 60), stored[2], strict=True))


def test_done_curves_are_skipped_mended_and_never_unpickled(
    digits_run, swept, tmp_path, monkeypatch
):
    folder = shutil.copytree(swept, tmp_path / "sweep")
    (folder / PICKLE).write_bytes(b"cut short")
    (folder / "sweep.csv").unlink()
    for owner, name in (
        (CutEvaluator, "evaluate"),
        (pickle, "load"),
        (pickle, "loads"),
    ):
        monkeypatch.delattr(owner, name)

    sweep(digits_run, folder, data={"chunk_size": 7})

    for name in (PICKLE, "sweep.csv"):
        assert (folder / name).read_bytes() == (swept / name).read_bytes()


def test_further_layers_join_the_earlier_ones(digits_run, swept, tmp_path):
    folder = shutil.copytree(swept, tmp_path / "sweep")

    (points,) = sweep_table.read(
        [sweep(digits_run, folder, l_name=["conv_1", "dense_1"])]
    )

    assert [p.layer for p in points[::12]] == ["conv_2", "conv_1", "dense_1"]
    assert len(list(folder.glob("*.pickle"))) == 9


@pytest.mark.parametrize(
    ("checkpoint", "change", "message"),
    [
        ("ckpt-2", {}, "the model's weights changed"),
        ("", {"n_exps": 5}, "`n_exps` was 4"),
        ("", {"seed": 1}, "`seed` was 8"),
        ("", {"data": {"val_disjoint": False}}, "the data changed"),
        ("", {"data": {"scaling": "unit"}}, "trained with `scaling` 'symmetric'"),
        ("", {"dataset_name": "cifar10"}, "trained with `dataset_name` 'digits'"),
        ("", {"l_name": "conv_9"}, "Unknown layer 'conv_9'"),
        ("", {"l_name": "output_1"}, "model output"),
        ("", {"pruning_methods": [("nrm", True)]}, "Did you mean 'norm'"),
        ("", {"pruning_methods": ("norm", True)}, "list of pairs"),
        ("", {"max_pruning_fraction": 1.0}, "less than 1"),
    ],
)
def test_refusals_leave_the_results_intact(
    digits_run, swept, checkpoint, change, message
):
    before = stand_ins.contents(swept)

    with pytest.raises(ValueError, match=message):
        sweep(digits_run / checkpoint, swept, **change)

    assert stand_ins.contents(swept) == before


def test_a_pickle_of_unknown_origin_is_refused(digits_run, swept, tmp_path):
    shutil.copy(swept / PICKLE, tmp_path)

    with pytest.raises(ValueError, match="does not say how it was made"):
        sweep(digits_run, tmp_path)


def test_a_sweep_and_a_run_do_not_share_a_folder(digits_run, swept):
    with pytest.raises(ValueError, match="from a training run"):
        sweep(digits_run, digits_run)
    with pytest.raises(ValueError, match="from a sweep"):
        stand_ins.train_digits(swept)


SCORER = """
import gin
SCALE = 1
def helper(x):
    return x * SCALE
@gin.configurable
def spread(stats, offset=0):
    return helper(stats.variance) + offset
"""


@pytest.mark.parametrize(
    ("old", "new", "binding"),
    [
        ("+ offset", "+ offset + 1", ""),
        ("x * SCALE", "x * SCALE * 2", ""),
        ("SCALE = 1", "SCALE = 100", ""),
        ("", "", "spread.offset = 1"),
    ],
)
def test_a_changed_scorer_is_refused(
    digits_run, tmp_path, monkeypatch, old, new, binding
):
    """None of these changes alters the order of the scores."""
    monkeypatch.syspath_prepend(tmp_path)

    def run(source):
        (tmp_path / "my_scorers.py").write_text(source)
        with gin.config.interactive_mode():
            module = importlib.reload(importlib.import_module("my_scorers"))
        gin.parse_config(binding if source != SCORER + "\n" else "")
        sweep(digits_run, tmp_path / "out", pruning_methods=[(module.spread, True)])

    run(SCORER + "\n")
    if not binding:
        run(SCORER + "\n# A comment changes nothing.\n")
    with pytest.raises(ValueError, match="the scorer's code changed"):
        run(SCORER.replace(old, new))


def test_a_scorer_that_reads_a_changed_file_is_refused(digits_run, tmp_path):
    path = tmp_path / "scores.npy"
    methods = [(lambda stats: np.load(path), False)]
    np.save(path, np.arange(64))
    sweep(digits_run, tmp_path / "out", pruning_methods=methods)

    np.save(path, -np.arange(64))

    with pytest.raises(ValueError, match="the order of the scores changed"):
        sweep(digits_run, tmp_path / "out", pruning_methods=methods)


def test_a_keras_file_with_nested_layers(tmp_path):
    blocks = [
        keras.Sequential([zoo.conv(4, "a", use_bias=False)], name=n) for n in "pq"
    ]
    model = zoo.chain(
        (8, 8, 1), *blocks, keras.layers.Flatten(), keras.layers.Dense(10)
    )
    model.save(tmp_path / "m.keras")

    table = sweep(
        tmp_path / "m.keras", tmp_path / "out", dataset_name="digits", l_name="all"
    )

    assert (table.parent / "100-p%2Fa-abs_mrs-True.pickle").exists()
    assert {point.layer for point in sweep_table.read([table])[0]} == {"p/a", "q/a"}
