import pathlib

import pytest

from tests.stand_ins import contents
from unitprune.utils import files


def write(folder, text, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def shard(index, count):
    return f"variables/variables.data-0000{index}-of-0000{count}"


@pytest.fixture
def folders(tmp_path):
    new = write(tmp_path / "new", "new", "saved_model.pb", shard(0, 1))
    old = write(tmp_path / "old", "old", "saved_model.pb", shard(0, 2), shard(1, 2))
    return new, write(old, "mine", "source.keras", "variables/notes", "assets/a.txt")


def test_only_a_saved_models_own_files_are_replaced(folders):
    new, old = folders

    files.place(new, old)

    assert {p.relative_to(old).as_posix(): x for p, x in contents(old).items()} == {
        **dict.fromkeys(["saved_model.pb", shard(0, 1)], b"new"),
        **dict.fromkeys(["source.keras", "variables/notes", "assets/a.txt"], b"mine"),
    }


def test_a_failed_move_puts_the_folder_back(folders, monkeypatch):
    new, old = folders
    before, replace = contents(old), pathlib.Path.replace

    def failing(start, end):
        if start == new / "saved_model.pb":
            raise OSError("Disk full.")
        return replace(start, end)

    monkeypatch.setattr(pathlib.Path, "replace", failing)
    with pytest.raises(OSError, match="Disk full"):
        files.place(new, old)

    assert contents(old) == before


def test_a_keras_2_saved_model_is_no_earlier_export(folders):
    old = write(folders[1], "", "keras_metadata.pb")

    with pytest.raises(FileExistsError, match="Keras 2 saved"):
        files.require_free(old, True, files.SAVED_MODEL)
