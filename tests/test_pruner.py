import sys

import keras
import numpy as np
import pytest
from keras import layers

import unitprune
from tests import stand_ins, zoo
from unitprune import pruner
from unitprune.models import model_load


@pytest.mark.parametrize("name", zoo.MODELS)
def test_contract_of_every_rule(name, tmp_path):
    model = zoo.MODELS[name]()
    x, y = zoo.batch(model)
    unit_pruner = pruner.UnitPruner(model, (x, y))
    for layer in pruner.process_layers2prune("all", model):
        unit_pruner.prune_layer(layer, 0.5)

    small = unit_pruner.shrink()
    small.save(tmp_path / "small.keras")
    loaded = keras.saving.load_model(tmp_path / "small.keras", safe_mode=False)

    assert loaded.count_params() < model.count_params() and not unitprune.masks(small)
    np.testing.assert_allclose(zoo.predict(loaded, x), zoo.predict(model, x), atol=1e-5)


@pytest.mark.parametrize("is_bp", [True, False])
@pytest.mark.parametrize("method", pruner.ALL_SCORING_FUNCTIONS)
def test_contract_of_every_scorer(method, is_bp):
    model = zoo.mlp()
    x, y = zoo.batch(model)
    scores = pruner.get_pruning_measurements(model, (x, y), "a")[0][method]["a"]
    bias = model.get_layer("b").bias.numpy()
    unit_pruner = pruner.UnitPruner(model, (x, y), "norm", not is_bp)

    unit_pruner.prune_layer("a", 0.5, pruning_method=method, is_bp=is_bp)

    assert unit_pruner.plan.keep == {"a": tuple(sorted(np.argsort(scores)[4:]))}
    assert (model.get_layer("b").bias.numpy() != bias).any() == is_bp
    np.testing.assert_allclose(
        zoo.predict(unit_pruner.shrink(), x), zoo.predict(model, x), atol=1e-5
    )


def wide(*widths):
    hidden = [layers.Dense(w, name=n) for n, w in zip("AB", widths, strict=False)]
    return zoo.chain((2,), *hidden, layers.Dense(2))


def mask(model, scores, factor=None, count=None):
    result = pruner.prune_model_with_scores(
        model, {"A": scores}, False, ["A"], factor, count, None
    )
    np.testing.assert_array_equal(result["A"][0], scores)
    return result["A"][1].tolist()


def test_the_lowest_go_first_and_of_equals_the_higher_index():
    assert mask(wide(5), [0.3, -0.2, 0.3, 0, 0.9], factor=0.7) == [1, 0, 0, 0, 1]


def test_totals_are_cumulative_and_units_never_return():
    model, scores = wide(5), [0.3, -0.2, 0.3, 0, 0.9]
    mask(model, [1, 1, 1, 1, 0], count=1)

    assert mask(model, scores, count=2) == [1, 0, 1, 1, 0]
    assert mask(model, scores, count=0) == [1, 0, 1, 1, 0]


def test_a_fraction_does_not_drift():
    assert sum(mask(wide(100), np.arange(100), factor=0.29)) == 71


def test_bad_input_leaves_every_layer_unpruned():
    model = wide(4, 4)

    with pytest.raises(ValueError, match="entry for layer 'B'"):
        pruner.prune_model_with_scores(
            model, {"A": range(4)}, False, "all", 0.5, None, None
        )

    assert not unitprune.masks(model)


def pool_pruner(a, b):
    model, scores = wide(len(a), len(b)), {"A": a, "B": b}
    return pruner.UnitPruner(model, zoo.batch(model), lambda stats: scores[stats.name])


@pytest.mark.parametrize(
    ("a", "b", "options", "expected"),
    [
        ([3, 4], [5, 12], {}, ("B", 0)),
        ([3, 4], [5, 12], {"normalized_scores": False}, ("A", 0)),
        ([3, 4], [5, 12], {"baselines": {"A": 0.3}}, ("A", 0)),
        ([3, 4], [3, 4], {}, ("A", 0)),
        ([3, 4], [0, 0], {}, ("B", 1)),
    ],
)
def test_prune_one_unit(a, b, options, expected):
    unit_pruner = pool_pruner(a, b)

    assert unit_pruner.prune_one_unit(["A", "B"], **options) == expected
    assert unit_pruner.plan.keep == {expected[0]: (1 - expected[1],)}


def test_prune_one_unit_never_empties_a_layer():
    unit_pruner = pool_pruner([0, 0], [5, 12])

    assert [unit_pruner.prune_one_unit("all")[0] for _ in range(2)] == ["A", "B"]
    with pytest.raises(ValueError, match="No unit is left"):
        unit_pruner.prune_one_unit("all")


def test_the_seed_drives_rand():
    def plan(seed):
        model = wide(40)
        unit_pruner = pruner.UnitPruner(model, zoo.batch(model), "rand", seed=seed)
        unit_pruner.prune_layer("A", 0.5)
        return unit_pruner.plan

    assert plan(1) == plan(1) != plan(2)


def test_a_count_wins_and_a_factor_of_zero_does_nothing():
    unit_pruner = pool_pruner([1, 2, 3, 4], [1, 2])

    unit_pruner.prune_layer("A", 0)
    assert not unit_pruner.plan.keep
    unit_pruner.prune_layer("A", 0.75, pruning_count=1)
    assert unit_pruner.plan.keep == {"A": (1, 2, 3)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"pruning_factor": f}, "less than 1") for f in (1, -0.1, "0.5", np.nan)),
        *(({"pruning_count": c}, "at least 1") for c in (0, 1.0, True)),
        ({"pruning_count": 4}, "the most is 3"),
        ({"is_bp": "False"}, "Unknown repair 'False'"),
        ({"is_bp": 2}, "True or False"),
        ({"pruning_method": "size"}, "Unknown scorer"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        pool_pruner([1, 2, 3, 4], [1, 2]).prune_layer("A", **options)


def test_layer_tokens():
    model = model_load.get_model("morcos_convfc")
    cases = {
        "firstconv": ["conv_1"],
        "midconv": ["conv_4"],
        "lastconv": ["conv_7"],
        "firstdense": ["dense_1"],
        "conv_2": ["conv_2"],
        ("dense_2", "conv_1"): ["dense_2", "conv_1"],
        "all": [*(f"conv_{i}" for i in range(1, 8)), "dense_1", "dense_2"],
    }

    assert {k: pruner.process_layers2prune(k, model) for k in cases} == cases
    for wrong, net in (("ALL", model), ([], model), ("firstconv", zoo.mlp())):
        with pytest.raises(ValueError, match="layer"):
            pruner.process_layers2prune(wrong, net)


def test_importing_the_package_has_no_side_effects():
    program = (
        "import os, sys; before = dict(os.environ); import unitprune;"
        "print(dict(os.environ) == before, 'tensorflow' in sys.modules)"
    )

    assert stand_ins.execute([sys.executable, "-c", program]).stdout == "True False\n"
    assert all(getattr(unitprune, name) for name in unitprune.__all__)
