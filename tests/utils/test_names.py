import pytest

from unitprune.utils.names import Names, is_inside

NAMES = Names(
    "layer",
    [("fc", 1), ("a/fc", 2), ("a/conv", 3), ("b/conv", 4), ("a/tie", 5), ("b/tie", 5)],
)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("fc", [1]), ("a/fc", [2]), ("b/conv", [4]), ("tie", [5]), ("c", []), ("a", [])],
)
def test_a_whole_path_or_its_end(name, expected):
    assert NAMES.find(name) == expected


def test_a_shared_end_is_refused():
    with pytest.raises(ValueError, match=r"Several layers .* mean a/conv, b/conv\."):
        NAMES.find("conv")


def test_only_whole_parts_lead_inside():
    names = ("outer", "inner", "outer/inner", "out", "conv")

    assert [is_inside("outer/inner/conv", x) for x in names] == [1, 1, 1, 0, 0]
