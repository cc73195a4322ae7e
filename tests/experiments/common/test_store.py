import pytest

from unitprune.experiments import demo
from unitprune.experiments.common import store
from unitprune.reports.sweep_table import Sweep


@pytest.mark.parametrize("name", ["config.gin", "recipe.yaml"])
def test_a_users_own_settings_are_not_replaced(name, tmp_path):
    (tmp_path / name).write_text("# Mine.")

    with (
        pytest.raises(FileExistsError, match=name),
        store.claim(tmp_path, Sweep) as claimed,
    ):
        claimed.save_config()

    assert (tmp_path / name).read_text() == "# Mine."


def test_the_demo_leaves_a_users_model(tmp_path):
    (tmp_path / "model.keras").write_text("mine")

    with pytest.raises(FileExistsError, match="the demo would replace"):
        demo.run_demo(tmp_path)
