import time

from unitprune.utils import progress


def test_redirected_output_has_whole_lines_and_an_estimate_without_the_first_step(
    capsys, monkeypatch
):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    with progress.Progress("train", 100, "step") as bar:
        for seconds in [60, *[1] * 99]:
            now[0] += seconds
            bar.advance()

    text = capsys.readouterr().err
    assert "\r" not in text and "\x1b" not in text
    assert "Estimated time left: 01:30 (train)." in text
    assert text.splitlines()[-1].startswith("train: 100/100")
