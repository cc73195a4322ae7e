import keras
import numpy as np
import pytest

import unitprune
from tests import stand_ins, zoo
from tests.stand_ins import STEPS
from unitprune import data
from unitprune.experiments import global_prune, prune_all_layers
from unitprune.models import model_load

SCHEDULE = [("conv_1", 0.5), ("dense_1", 0.25), ("conv_1", 0.75)]


def by_layer(run, outdir, schedule=SCHEDULE, **settings):
    settings = {
        "epochs": 2,
        "n_finetune": 7,
        "log_interval": 10,
        "lr": 0.01,
        **settings,
    }
    return prune_all_layers.prune_and_finetune_model(
        schedule, run, outdir=outdir, data_options=stand_ins.DATA, **settings
    )


def by_unit(run, outdir, **settings):
    settings = {"n_units_target": 5, "n_finetune": 3, "log_interval": 6, **settings}
    return global_prune.prune_and_finetune_model(
        model_dir=run, outdir=outdir, data_options=stand_ins.DATA, **settings
    )


def assert_shrunk_equals_masked(folder):
    ((x, _),) = data.get_datasets("digits")[3]
    masked, small = (
        model_load.get_model(load_path=folder / n) for n in ("", "model.keras")
    )
    assert unitprune.masks(masked) and small.count_params() < masked.count_params()
    np.testing.assert_allclose(small(x), masked(x), atol=1e-4)
    return small


def kept(folder):
    return {
        k: len(v) for k, v in unitprune.Plan.load(folder / "plan.json").keep.items()
    }


def test_prune_all_layers(digits_run, tmp_path):
    outcome = by_layer(digits_run, tmp_path, epochs=5, checkpoint_interval=1)

    small = assert_shrunk_equals_masked(tmp_path)
    assert kept(tmp_path) == {"conv_1": 8, "dense_1": 96}
    assert (outcome.macs, outcome.params) == (
        unitprune.analyze(small).macs,
        small.count_params(),
    )
    assert sorted(p.stem for p in tmp_path.glob("*.index")) == [
        "ckpt-3",
        "ckpt-4",
        "ckpt-5",
    ]
    found = stand_ins.summaries(tmp_path)
    sparsity = {
        step: float(x) for step, x in found["conv_1_sparsity"].items() if step < 25
    }
    assert sparsity == {0: 0.5, 7: 0.5, 10: 0.5, 14: 0.75, 20: 0.75}
    assert (
        found["val_loss"].keys() == found["dense_1_mask_bias"].keys() >= sparsity.keys()
    )
    assert list(found["loss_train"]) == list(found["x"]) == list(range(0, 60, 10))


def test_momentum_starts_again_after_each_entry(digits_run, tmp_path):
    """So the last step's update is all that the momentum then holds."""
    schedule = [("conv_1", 0), ("conv_1", 0)]
    by_layer(digits_run, tmp_path, schedule, epochs=1, n_finetune=STEPS - 1)
    values = stand_ins.checkpoint_values(tmp_path / "ckpt-1")
    momentum = values["optimizer/9/.ATTRIBUTES/VARIABLE_VALUE"]  # Of the output's bias.
    model = model_load.get_model(load_path=tmp_path)
    for index, weight in enumerate(model.weights):
        weight.assign_sub(values[f"optimizer/{index + 2}/.ATTRIBUTES/VARIABLE_VALUE"])
    x, y = next(
        iter(data.get_datasets("digits", **stand_ins.DATA).training_batches(STEPS - 1))
    )

    gradient = np.mean(keras.ops.softmax(model(x)) - np.eye(10)[y], axis=0)

    np.testing.assert_allclose(momentum, -0.01 * gradient, atol=1e-6)
    assert values["optimizer/0/.ATTRIBUTES/VARIABLE_VALUE"] == STEPS


def test_global_prune_resumes_to_the_same_run(digits_run, tmp_path):
    options = {"pruner_options": {"pruning_method": "rand"}, "checkpoint_interval": 2}
    by_unit(digits_run, tmp_path / "whole", **options)
    by_unit(digits_run, tmp_path / "parts", n_units_target=3, **options)

    by_unit(digits_run, tmp_path / "parts", **options)

    stand_ins.assert_same_checkpoint(
        tmp_path / "whole/ckpt-5", tmp_path / "parts/ckpt-5"
    )
    small = assert_shrunk_equals_masked(tmp_path / "parts")
    assert sum(small.get_layer(name).filters for name in ("conv_1", "conv_2")) == 96 - 5
    values = stand_ins.checkpoint_values(tmp_path / "whole/ckpt-4")
    assert values["c_pruning_step/.ATTRIBUTES/VARIABLE_VALUE"] == 5
    assert list(stand_ins.summaries(tmp_path / "whole")["conv_2_sparsity"]) == [
        0,
        6,
        12,
    ]


@pytest.mark.parametrize(
    ("run", "settings"),
    [(by_layer, {}), (by_unit, {"n_units_target": 20, "n_finetune": 1})],
)
def test_refit_in_the_schedules(digits_run, tmp_path, run, settings):
    ((x, _),) = data.get_datasets("digits")[3]
    full = model_load.get_model(load_path=digits_run)(x)

    def error(repair):
        options = {"pruning_method": "rand", "repair": repair}
        run(digits_run, tmp_path / repair, lr=0, pruner_options=options, **settings)
        return np.square(
            assert_shrunk_equals_masked(tmp_path / repair)(x) - full
        ).mean()

    assert error("refit") < 0.2 * error("mean")


def test_the_regulariser_takes_from_the_costly_layer(digits_run, tmp_path):
    by_unit(digits_run, tmp_path, flop_regularizer=100)

    assert kept(tmp_path) == {"conv_2": 59}


def test_pruning_goes_on_from_a_pruned_run(digits_run, tmp_path):
    by_layer(digits_run, tmp_path / "first", [("conv_1", 0.5)], epochs=1)

    by_layer(tmp_path / "first", tmp_path / "second", [("all", 0.25)], epochs=1)

    assert kept(tmp_path / "second") == {"conv_1": 16, "conv_2": 48, "dense_1": 96}
    assert_shrunk_equals_masked(tmp_path / "second")


def test_biases_are_added_where_the_means_need_them(tmp_path):
    convs = [zoo.conv(4, name, activation="sigmoid", use_bias=False) for name in "ab"]
    model = zoo.chain((8, 8, 1), *convs, keras.layers.Flatten(), keras.layers.Dense(10))
    model.save(tmp_path / "m.keras")

    by_layer(
        tmp_path / "m.keras", tmp_path / "out", [("a", 0.5)], dataset_name="digits"
    )

    assert unitprune.Plan.load(tmp_path / "out/plan.json").added_biases == ("b",)
    assert assert_shrunk_equals_masked(tmp_path / "out").get_layer("b").use_bias


def test_pruning_random_weights_warns(tmp_path, caplog):
    model = {"model_arch_name": "digits_conv"}

    by_unit(
        None, tmp_path, dataset_name="digits", n_units_target=1, model_options=model
    )

    assert "prunes a random network" in caplog.text


@pytest.mark.parametrize(
    ("run", "settings", "message"),
    [
        (by_layer, {"n_finetune": 12}, "due at step 24, but 2 epoch"),
        (by_layer, {"n_finetune": 0}, "`n_finetune` must be"),
        (by_layer, {"schedule": [("conv_1", 1.5)]}, "fraction of conv_1"),
        (by_layer, {"schedule": [("conv_1", 0.5), ("conv1", 0.5)]}, "Did you mean"),
        (by_layer, {"pruner_options": {"pruning_method": "x"}}, "Unknown scorer"),
        (by_unit, {"n_units_target": 95}, "can lose only 94 units"),
        (by_unit, {"n_finetune": -1}, "`n_finetune` must be"),
    ],
)
def test_bad_settings_are_refused_before_any_work(
    digits_run, tmp_path, run, settings, message
):
    with pytest.raises(ValueError, match=message):
        run(digits_run, tmp_path, **settings)

    assert not stand_ins.contents(tmp_path)


def test_a_resume_needs_the_same_source_scorer_and_command(digits_run, tmp_path):
    def scorer(stats):
        return stats.variance * scale

    scale, options = 1, {"pruner_options": {"pruning_method": scorer}}
    by_unit(digits_run, tmp_path, n_units_target=1, **options)

    with pytest.raises(ValueError, match="the model's weights changed"):
        by_unit(digits_run / "ckpt-2", tmp_path, **options)
    with pytest.raises(ValueError, match="from `global_prune`"):
        by_layer(digits_run, tmp_path)
    scale = 2
    with pytest.raises(ValueError, match="the scorer's code changed"):
        by_unit(digits_run, tmp_path, **options)
