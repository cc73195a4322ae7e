import pytest

from tests import zoo
from unitprune import Plan
from unitprune.graph import groups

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
        ('"version": 1', '"version": 2', "format version 2"),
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
    structure, _ = groups.open_model(zoo.convnet(), None)

    with pytest.raises(ValueError, match="expects 8 units in 'a', which has 6"):
        structure.keep(Plan.from_json(VERSION_1))
