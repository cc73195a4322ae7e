import keras
import numpy as np

from tests import tasks
from tests.cli.test_commands import UNITPRUNE
from tests.stand_ins import execute


def test_the_table_and_the_page_have_each_budget(tmp_path):
    model, _, (x, y) = tasks.simple("multiclass")
    keras.Model(model.input, model.output).save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", x=x, y=y)
    flags = "--data=data.npz --validation_data=data.npz --report=page.html"

    done = execute(
        [
            *UNITPRUNE,
            "tradeoff",
            "model.keras",
            "--keep_macs=0.75,0.5",
            "--edits=width,depth",
            *flags.split(),
        ],
        cwd=tmp_path,
    )

    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines() if "%" in line]
    assert [row[0] for row in rows] == ["100.0%", "75.0%", "50.0%"]
    assert float(rows[0][-1]) == np.mean(np.argmax(model(x), axis=1) == y)
    assert (tmp_path / "page.html").read_text().count("<tr>") == 4
