import json
import shutil

import keras
import numpy as np
import pytest

from tests import stand_ins, zoo
from unitprune.models.model_load import get_model
from unitprune.models.run_folder import RunRecord


def test_a_folder_a_checkpoint_and_a_file_all_load(digits_run, tmp_path):
    moved = shutil.copytree(digits_run, tmp_path / "moved")
    names = ("", "ckpt-4", "ckpt-4.index", "model.keras", "ckpt-2")

    *newest, earlier = (
        get_model(load_path=moved / name).get_weights() for name in names
    )

    for weights in newest[1:]:
        np.testing.assert_equal(weights, newest[0])
    assert not np.array_equal(earlier[0], newest[0][0])


def test_no_checkpoint_is_an_os_error(tmp_path):
    for path in (tmp_path, tmp_path / "ckpt-3", tmp_path / "model.keras"):
        with pytest.raises(OSError, match=r"No checkpoint|no model file"):
            get_model(load_path=path)


def test_a_conflicting_name_or_dataset_is_refused(digits_run):
    with pytest.raises(ValueError, match="holds a 'digits_conv'"):
        get_model("vgg_16", load_path=digits_run)
    with pytest.raises(ValueError, match="trained on 'digits'"):
        get_model(dataset_name="cifar10", load_path=digits_run)


def test_a_checkpoint_from_another_run_is_refused(digits_run, tmp_path):
    stand_ins.train_digits(tmp_path, epochs=1)
    for path in digits_run.glob("ckpt-2.*"):
        shutil.copy(path, tmp_path)

    with pytest.raises(ValueError, match="comes from another run"):
        get_model(load_path=tmp_path / "ckpt-2")


@pytest.mark.parametrize(
    "name", ["ckpt-4.index", "ckpt-4.data-00000-of-00001", "run.json", "initial.keras"]
)
def test_a_truncated_file_is_named(digits_run, tmp_path, name):
    path = shutil.copytree(digits_run, tmp_path / "run") / name
    path.write_bytes(path.read_bytes()[:200])

    with pytest.raises(ValueError, match=name.split(".")[0]):
        get_model(load_path=path.parent)


def test_loading_runs_no_code_from_the_file(tmp_path):
    zoo.partly_unknown().save(tmp_path / "lambda.keras")

    with pytest.raises(ValueError, match="no Python lambdas"):
        get_model(load_path=tmp_path / "lambda.keras")


def test_a_file_must_fit_the_dataset(tmp_path):
    zoo.chain((8, 8, 1), keras.layers.Flatten(), keras.layers.Dense(3)).save(
        tmp_path / "m.keras"
    )

    with pytest.raises(ValueError, match="10 classes"):
        get_model(dataset_name="digits", load_path=tmp_path / "m.keras")


def test_an_unfinished_run_needs_a_named_checkpoint(digits_run, tmp_path):
    run = shutil.copytree(digits_run, tmp_path / "run")
    (run / "model.keras").unlink()

    with pytest.raises(ValueError, match=r"has not finished.*run/ckpt-4"):
        get_model(load_path=run)
    np.testing.assert_equal(
        get_model(load_path=run / "ckpt-4").get_weights(),
        get_model(load_path=digits_run).get_weights(),
    )


def test_a_lengthened_run_is_unfinished_despite_its_earlier_results(
    digits_run, tmp_path
):
    run = shutil.copytree(digits_run, tmp_path / "run")
    results = json.loads((run / "results.json").read_text())
    results["steps"] = 2 * stand_ins.STEPS
    (run / "results.json").write_text(json.dumps(results))

    with pytest.raises(ValueError, match="has not finished"):
        get_model(load_path=run)


def test_a_record_without_a_way_to_resize_means_cropping(digits_run, tmp_path):
    record = json.loads((digits_run / "run.json").read_text())
    del record["dataset"]["resize"]
    (tmp_path / "run.json").write_text(json.dumps(record))

    assert RunRecord.load(tmp_path).dataset.resize == "crop"
