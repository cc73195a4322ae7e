import dataclasses

import numpy as np
import pytest

from unitprune.utils import storage


@dataclasses.dataclass
class Widths(storage.Record):
    FILE_NAME = "widths.json"
    widths: tuple[int, ...]


def test_a_record_comes_back_with_its_types(tmp_path):
    assert Widths.find(tmp_path) is None

    Widths((3, 4)).save(tmp_path)

    assert Widths.find(tmp_path) == Widths((3, 4))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 1}', "is damaged: `widths`: Field required"),
        ('{"version": 1, "widths": [1, "x"]}', r"is damaged: `widths\.1`"),
        ('{"version": 2, "widths": []}', "has format version 2"),
        ('{"vers', "not valid JSON"),
    ],
)
def test_a_damaged_record(tmp_path, text, message):
    (tmp_path / "widths.json").write_text(text)

    with pytest.raises(ValueError, match=message):
        Widths.find(tmp_path)


def test_a_nested_state_has_flat_names():
    content = storage.state_bytes({"a": {"x": 1, "y": [2, (3, 4)]}, "ab": 5})

    state = storage.load_state(content)

    np.testing.assert_equal(state, {"a/x": 1, "a/y/0": 2, "a/y/1": [3, 4], "ab": 5})
    assert list(storage.section(state, "a")) == ["x", "y/0", "y/1"]
    with pytest.raises(ValueError, match="The state is damaged"):
        storage.load_state(content[:-40], "The state")
