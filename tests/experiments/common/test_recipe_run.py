import keras
import numpy as np
import pytest

import unitprune
from tests import stand_ins, zoo
from tests.recipes.helpers import gm, manager
from unitprune import recipes
from unitprune.models import model_load


@pytest.mark.filterwarnings("ignore:.*sparsity of")
def test_a_run_resumes_in_mid_schedule(tmp_path, digits_run):
    recipe = manager(
        gm(params=["conv_2.weight"], end_epoch=3, update_frequency=0.7),
        gm(params=["dense_1.weight"], end_epoch=2, mask_type="filter", repair="mean"),
        recipes.SetLearningRateModifier(learning_rate=0.03),
        recipes.SetWeightDecayModifier(weight_decay=0.01, start_epoch=0.5),
        recipes.TrainableParamsModifier(
            params=["conv_1.bias"], trainable=False, end_epoch=2
        ),
        recipes.DistillationModifier(),
    )
    settings = {"recipe": str(recipe), "teacher": digits_run}
    whole = stand_ins.train_digits(tmp_path / "whole", **settings)

    stand_ins.train_digits(tmp_path / "parts", epochs=1, **settings)
    stand_ins.train_digits(tmp_path / "parts", **settings)

    stand_ins.assert_same_checkpoint(
        tmp_path / "whole/ckpt-3", tmp_path / "parts/ckpt-3"
    )
    model, logged = (
        keras.models.load_model(whole.model_path),
        stand_ins.summaries(tmp_path / "whole"),
    )
    assert np.mean(model.get_layer("conv_2").kernel.numpy() == 0) == pytest.approx(
        0.8, abs=1e-4
    )
    assert (model.get_layer("dense_1").units, logged["lr"][5]) == (26, np.float32(0.03))
    with pytest.raises(ValueError, match="the recipe changed"):
        stand_ins.train_digits(tmp_path / "parts", recipe=str(manager(gm())))


def test_a_filter_recipe_ends_in_a_narrower_residual_network(tmp_path):
    recipe = manager(
        gm(recipes.StructuredPruningModifier, final_sparsity=0.5, end_epoch=1)
    )

    outcome = stand_ins.train_digits(tmp_path, "resnet_20", recipe=str(recipe))

    narrow = keras.models.load_model(outcome.model_path)
    masked = model_load.get_model(load_path=tmp_path)
    x, _ = zoo.batch(masked)
    assert {g.width for g in unitprune.analyze(narrow).groups} == {8, 16, 32, 10}
    np.testing.assert_allclose(
        zoo.predict(narrow, x), zoo.predict(masked, x), 1e-3, 1e-3
    )
