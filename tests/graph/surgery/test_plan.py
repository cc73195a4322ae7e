import dataclasses

import keras
import numpy as np
import pytest

import unitprune
from tests import zoo
from unitprune import Plan
from unitprune.graph.groups import discovery
from unitprune.graph.surgery import planning

VERSION_1 = """{
 "version": 1, "groups": {"a": {"width": 8, "keep": [0, 5]}}, "added_biases": ["b"]
}"""


def test_version_1_opens_and_round_trips(tmp_path):
    (tmp_path / "plan.json").write_text(VERSION_1 + "\r\n", encoding="utf-8-sig")

    plan = Plan.load(tmp_path / "plan.json")

    assert (
        plan == Plan({"a": (0, 5)}, {"a": 8}, ("b",)) == Plan.from_json(plan.to_json())
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "format version 3"),
        ("[0, 5]", "[0, 8]", "units 0 to 7"),
        ("[0, 5]", "[]", "must keep some"),
        ('"width"', '"size"', "needs a `width`"),
        ("}}", "}", "not valid JSON"),
    ],
)
def test_damaged_plans(old, new, message):
    with pytest.raises(ValueError, match=message):
        Plan.from_json(VERSION_1.replace(old, new))


def test_a_plan_for_another_model_is_refused():
    structure, _ = discovery.open_model(zoo.convnet(), None)

    with pytest.raises(ValueError, match="expects 8 units in 'a', which has 6"):
        planning.keep_of(structure, Plan.from_json(VERSION_1))


def unnamed(width=8):
    hidden = (keras.layers.Dense(width, "sigmoid", use_bias=False) for _ in range(3))
    return zoo.chain((4,), *hidden, keras.layers.Dense(3, use_bias=False))


def test_plans_compose_in_original_indices():
    model = zoo.MODELS["mlp"]()
    first = unitprune.plan_removal(model, {"a": [0, 3]})
    half = unitprune.apply_plan(model, first)
    second = unitprune.plan_removal(half, {"a": [0, 2], "b": [5]})

    both = first.then(second)

    assert both.keep == {"a": (2, 5, 6, 7), "b": (0, 1, 2, 3, 4)}
    np.testing.assert_equal(
        unitprune.apply_plan(model, both).get_weights(),
        unitprune.apply_plan(half, second).get_weights(),
    )
    with pytest.raises(ValueError, match="later plan is for another model"):
        second.then(first)


def test_a_stored_plan_fits_a_fresh_copy_with_other_names_and_no_other_model(tmp_path):
    model = unnamed()
    x = zoo.batch(model, 100)[0]
    result = unitprune.prune(model, x, keep_macs=0.5, check_scaling=False)
    result.plan.save(tmp_path / "plan.json")

    rebuilt = unitprune.apply_plan(unnamed(), tmp_path / "plan.json")

    rebuilt.set_weights(result.model.get_weights())
    np.testing.assert_array_equal(zoo.predict(rebuilt, x), zoo.predict(result.model, x))
    assert result.plan.added_biases
    for other in (unnamed(9), result.model):
        with pytest.raises(ValueError, match="for another model"):
            unitprune.apply_plan(other, result.plan)


def test_a_plan_from_when_a_layer_was_locked_is_matched_by_names():
    hidden = [keras.layers.Dense(4, name=name) for name in "ab"]
    model = zoo.chain((3,), *hidden, keras.layers.Dense(2))
    plan = unitprune.plan_removal(model, {"b": [0]})
    # While `a` had no rule, `b` was the first producer.
    stored = dataclasses.replace(plan, places={"b": (0, 0)})

    small = unitprune.apply_plan(model, stored)

    assert [layer.units for layer in small.layers] == [4, 3, 2]
