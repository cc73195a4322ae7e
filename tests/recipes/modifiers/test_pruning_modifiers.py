import keras
import numpy as np
import pytest

import unitprune
from tests import zoo
from tests.recipes.helpers import gm, kernel, manager, mlp, zeros
from unitprune import recipes


def pruned(weights, **fields):
    model = zoo.chain((len(weights),), zoo.dense(weights, name="a"))
    return kernel(manager(gm(**fields)).apply(model))


@pytest.mark.parametrize(
    ("epoch", "expected"),
    [
        (0, (0.05, 0.05, 0.05)),
        (5, (0.05, 0.05, 0.05)),
        (7.5, (0.2375, 0.483594, 0.118580)),
        (10, (0.425, 0.70625, 0.204725)),
        (14, (0.725, 0.79925, 0.451881)),
        (15, (0.8, 0.8, 0.8)),
    ],
)
def test_interpolation(epoch, expected):
    found = [
        gm(
            init_sparsity=0.05, start_epoch=5, end_epoch=15, inter_func=name
        ).sparsity_at(epoch)
        for name in ("linear", "cubic", "inverse_cubic")
    ]

    assert found == pytest.approx(expected, abs=1e-6)


WEIGHTS = [[1, -9], [2, 8], [-3, 1], [4, 1], [9, 2], [9, 1], [7, -3], [1, 2]]


@pytest.mark.parametrize(
    ("mask_type", "columns"),
    [
        ("unstructured", ("00111110", "11000010")),
        ("filter", ("11111111", "00000000")),
        ("channel", ("11001100", "11001100")),
        ("block4", ("00001111", "11110000")),
        ([1, 2], ("00001111", "11000000")),
        ([2, 4], ("00001111", "00001111")),
        ([1, -1], ("11111111", "00000000")),
        ("2:4", ("00111100", "11000011")),
        ("tensorrt", ("00111100", "11000011")),
    ],
)
def test_mask_types(mask_type, columns):
    expected = np.array([list(map(int, column)) for column in columns]).T
    if mask_type == [1, 2]:
        expected[2:4, 0] = 1

    found = pruned(WEIGHTS, mask_type=mask_type, final_sparsity=0.5)

    np.testing.assert_array_equal(found, expected * WEIGHTS)


def test_a_short_last_block_is_scored_by_its_mean():
    found = pruned([[2], [2], [2], [2], [3]], mask_type="block", final_sparsity=0.5)

    assert found.ravel().tolist() == [0, 0, 0, 0, 3]


def test_ties_remove_exactly_the_count():
    assert (pruned(np.ones((10, 3)), final_sparsity=0.35) == 0).sum() == 10


def test_global_mode_ranks_all_tensors_together():
    model = mlp()
    sizes = np.abs(
        np.concatenate([kernel(model, x).ravel() for x in ("a", "b", "out")])
    )
    threshold = np.sort(sizes)[round(0.8 * len(sizes))]
    expected = np.abs(kernel(model)) < threshold

    manager(gm(recipes.GlobalMagnitudePruningModifier)).apply(model)

    np.testing.assert_array_equal(kernel(model) == 0, expected)


def test_the_first_match_in_a_map_wins():
    levels = {0.5: ["b.weight"], 0.25: ["re:[ab]/kernel"]}

    model = manager(gm(params=[], final_sparsity=levels)).apply(mlp())

    assert [zeros(model, name) for name in ("a", "b", "out")] == [40, 120, 0]


def test_nested_layers_answer_to_their_paths():
    model = zoo.MODELS["nested"]()

    manager(gm(params=["inner.block.a.weight"])).apply(model)

    block = model.get_layer("inner").get_layer("block")
    assert (zeros(model), zeros(block)) == (0, round(0.8 * 9 * 5 * 4))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("params: [a.weight, c.weight]", r"line 7: .*'c.weight' matches nothing"),
        ("params: [out.weight]\n  mask_type: [2, 4]", "does not divide"),
        (
            "params: []\n  mask_type: filter\n  scorer: abs_mrs",
            "line 9: .*Pass them as `data=",
        ),
    ],
)
def test_a_fault_at_binding_names_its_place_and_changes_nothing(
    tmp_path, fields, message
):
    path, model = tmp_path / "r.yaml", mlp()
    usual = "init_sparsity: 0\n  final_sparsity: 0.5\n  start_epoch: 0\n  end_epoch: 9"
    path.write_text(
        f"- !GMPruningModifier\n  {usual}\n  update_frequency: 1\n  {fields}\n- {gm()}"
    )

    with pytest.raises(ValueError, match=rf"r\.yaml, .*{message}"):
        recipes.ScheduledModifierManager.from_yaml(path).apply(model)
    assert zeros(model) == 0


@pytest.mark.parametrize("params", ["__ALL_PRUNABLE__", "__ALL__"])
def test_filter_masks_follow_the_groups_to_a_narrower_model(params):
    model = zoo.MODELS["residual"]()
    x, _ = zoo.batch(model)
    norms = sum(
        np.linalg.norm(kernel(model, name).reshape(-1, 5), axis=0)
        for name in ("a", "outer_0", "outer_1")
    )

    modifier = gm(recipes.StructuredPruningModifier, params=params, final_sparsity=0.4)
    narrow = unitprune.remove_masked(manager(modifier).apply(model))

    assert [g.width for g in unitprune.analyze(narrow).groups] == [3, 2, 2, 3]
    np.testing.assert_array_equal(
        kernel(model).any(axis=(0, 1, 2)), norms > np.sort(norms)[1]
    )
    np.testing.assert_allclose(zoo.predict(narrow, x), zoo.predict(model, x), atol=1e-5)
    assert kernel(narrow, "out").all()


def test_a_global_filter_mask_empties_no_layer():
    model = mlp()
    model.get_layer("b").kernel.assign(kernel(model, "b") / 1000)

    manager(gm(mask_type="filter", global_sparsity=True, final_sparsity=0.5)).apply(
        model
    )

    widths = [g.width for g in unitprune.analyze(unitprune.remove_masked(model)).groups]
    assert widths == [15, 1, 3]


def test_param_groups_share_a_mask():
    model = zoo.MODELS["residual"]()
    names = [["inner_0.weight", "inner_1.weight"]]
    kind = recipes.StructuredPruningModifier
    scores = sum(
        np.linalg.norm(kernel(model, f"inner_{i}")[0, 0], axis=0) for i in "01"
    )

    manager(gm(kind, params=names[0], param_groups=names, final_sparsity=0.5)).apply(
        model
    )

    for name in ("inner_0", "inner_1"):
        live = kernel(model, name).any(axis=(0, 1, 2))
        np.testing.assert_array_equal(live, scores > np.median(scores))
    with pytest.raises(ValueError, match="matches nothing"):
        manager(gm(kind, param_groups=[["nope"]])).apply(model)
    with pytest.raises(ValueError, match="one group only"):
        gm(kind, param_groups=[["a"], ["a"]])


@pytest.mark.parametrize(
    ("scorer", "repair"), [("abs_mrs", "mean"), ("reconstruction", "refit")]
)
def test_a_scorer_and_repair_do_what_the_pruner_does(scorer, repair):
    model, other = mlp(), mlp()
    data = zoo.batch(model, 200)
    fields = {"mask_type": "filter", "scorer": scorer, "repair": repair}

    manager(gm(params=["a.weight"], final_sparsity=0.5, **fields)).apply(model, data)

    unitprune.UnitPruner(other, data, scorer, repair=repair).prune_layer("a", 0.5)
    for ours, theirs in zip(model.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_unit_masks_and_recipe_masks_combine():
    model = mlp()
    model.get_layer("a").kernel.constraint = keras.constraints.NonNeg()
    unitprune.UnitPruner(model, zoo.batch(model), "norm", False).prune_layer("a", 0.25)

    manager(gm(params=["a.weight"], final_sparsity=0.5)).apply(model)

    (mask,) = [m for m in unitprune.masks(model) if m.variable.shape == (8, 20)]
    assert (~mask.numpy()).sum() == 80
    assert (~mask.numpy().any(axis=0)).sum() >= 5
    assert not mask(-np.ones((8, 20), "float32")).numpy().any()
