import keras
import numpy as np
import pytest

from tests import stand_ins, zoo
from tests.recipes.helpers import assert_same_weights, fit, kernel, mlp, recorder, zeros
from unitprune.recipes import GMP, Gradual, LogSparsity, SparsityCallback, Static


def gmp():
    return GMP(Gradual(0.1, 0.6, 0, 20, "linear"), update={"freq": 4})


def test_a_static_mask_never_changes_and_nan_gradients_vanish():
    model = mlp("adam")
    callback = SparsityCallback(lambda: Static(0.5))
    callback.setup(model)
    masked = kernel(model) == 0
    fit(model, callback, epochs=1)

    weight = model.get_layer("a").kernel
    model.optimizer.apply([np.where(masked, np.nan, 1).astype("float32")], [weight])

    assert masked.sum() == 80
    np.testing.assert_array_equal(kernel(model) == 0, masked)
    assert all(np.isfinite(v.numpy()).all() for v in model.optimizer.variables)


def test_the_default_filter_and_topk():
    model = zoo.chain(
        (3,), keras.layers.Embedding(5, 4), keras.layers.Dense(5, name="a")
    )
    largest = np.abs(kernel(model)) > np.median(np.abs(kernel(model)))

    SparsityCallback(Static(0.5, "topk")).setup(model)

    np.testing.assert_array_equal(kernel(model) != 0, largest)
    assert model.layers[0].embeddings.numpy().all()


def test_gmp_updates_after_the_step_and_is_logged_at_every_step(tmp_path):
    model = mlp()
    seen, record = recorder(lambda: zeros(model))

    fit(model, LogSparsity(tmp_path / "tb"), SparsityCallback(gmp()), record)

    logged = stand_ins.summaries(tmp_path)
    assert seen == [16 * (1 + step // 4) for step in range(24)]
    target = logged[f"sparsity/{model.name}/*/target"]
    actual = logged[f"sparsity/{model.name}/a/kernel/actual"]
    assert list(target) == list(actual) == list(range(1, 25))
    assert [target[2], actual[2], actual[4]] == pytest.approx([0.15, 0.1, 0.2])


def test_static_logs_its_level_and_none_is_inert(tmp_path):
    model = mlp()
    fit(mlp(), SparsityCallback(Static(0.3)), LogSparsity(tmp_path / "tb"), epochs=1)

    with pytest.raises(
        ValueError, match="needs a `SparsityCallback` with an algorithm"
    ):
        fit(model, SparsityCallback(), LogSparsity(tmp_path / "other"))
    logged = {tag: float(x[6]) for tag, x in stand_ins.summaries(tmp_path).items()}
    assert logged == pytest.approx({"sparsity/*/target": 0.3, "sparsity/*/actual": 0.3})
    assert zeros(model) == 0


@pytest.mark.filterwarnings("ignore:.*sparsity of")
def test_the_state_resumes_and_needs_its_masks(tmp_path):
    whole, resumed = mlp("adam"), mlp("adam")
    fit(whole, SparsityCallback(gmp()))
    first, second = SparsityCallback(gmp()), SparsityCallback(gmp())
    fit(mlp("adam"), first, epochs=1)
    first.save(tmp_path / "state.npz")

    fit(resumed, second, initial_epoch=second.load(tmp_path / "state.npz", resumed))

    assert_same_weights(resumed, whole)
    arrays = first.state_dict()["model"]
    dense = {
        "model": {k: np.ones_like(x) for k, x in arrays.items() if "_mask" not in k}
    }
    assert len(arrays) == len(dense["model"]) + 3
    with pytest.raises(RuntimeError, match="has no masks"):
        second.load_state_dict(dense)
    lenient = SparsityCallback(Static(0.5), disable_strict_checkpoint_loading=True)
    lenient.setup(model := mlp())
    lenient.load_state_dict(dense)
    assert kernel(model).sum() == 80


def test_a_second_optimizer_and_bad_settings_are_refused():
    model, callback = mlp(), SparsityCallback(Static(0.5))
    callback.setup(model)
    model.compile("adam", "mse")

    with pytest.raises(RuntimeError, match="another optimizer"):
        callback.setup(model)
    with pytest.raises(ValueError, match="`sparsity` must be a number"):
        Static(1.0)
    with pytest.raises(ValueError, match="Unknown key of `update`"):
        GMP(0.5, update={"frequency": 2})
