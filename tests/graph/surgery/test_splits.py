import keras
import numpy as np
import pytest
from keras import layers

import unitprune
from tests import zoo
from unitprune import Plan
from unitprune.graph.groups import discovery
from unitprune.graph.surgery import splits
from unitprune.graph.surgery.verify import ShrinkError

CASES = {
    "dense": ((5,), lambda: layers.Dense(7, "softmax")),
    "dense over steps": ((3, 5), lambda: layers.Dense(4, use_bias=False)),
    "einsum": ((3, 5), lambda: layers.EinsumDense("abc,cd->abd", (3, 6), "relu", "d")),
    "einsum to heads": ((3, 5), lambda: layers.EinsumDense("abc,cde->abde", (3, 2, 4))),
    "einsum of heads": ((2, 3), lambda: layers.EinsumDense("...cd,cde->...e", (5,))),
    "1D": ((9, 3), lambda: layers.Conv1D(5, 3, 2, "same")),
    "1D causal": ((9, 6), lambda: layers.Conv1D(4, 3, 1, "causal", dilation_rate=2)),
    "1D narrowing": ((9, 6), lambda: layers.Conv1D(4, 3, 2)),
    "2D": ((7, 8, 3), lambda: layers.Conv2D(4, 3, 2, "same", activation="relu")),
    "2D uneven": ((9, 8, 3), lambda: layers.Conv2D(4, (2, 3), (1, 2))),
    "2D dilated": ((9, 9, 3), lambda: layers.Conv2D(4, 3, dilation_rate=(2, 3))),
    "2D a row": ((5, 6, 5), lambda: layers.Conv2D(3, (1, 3), 2, "same")),
    "2D pointwise": ((5, 5, 6), lambda: layers.Conv2D(4, 1, 2)),
    "channels first": (
        (3, 7, 8),
        lambda: layers.Conv2D(4, 3, 2, data_format="channels_first"),
    ),
    "3D": ((4, 5, 5, 2), lambda: layers.Conv3D(3, 3, (1, 2, 2), "same")),
}


@pytest.mark.parametrize("name", CASES)
def test_a_split_at_full_rank_changes_no_output(name, tmp_path):
    shape, make = CASES[name]
    layer = make()
    model = zoo.randomized(zoo.chain(shape, layer))
    structure, _ = discovery.open_model(model, None)
    split = splits.Split(structure, *splits.splittable(structure))

    both = unitprune.apply_plan(model, Plan(ranks={layer.name: split.full_rank}))

    both.save(tmp_path / "split.keras")
    loaded, x = keras.saving.load_model(tmp_path / "split.keras"), zoo.batch(model)[0]
    np.testing.assert_allclose(zoo.predict(loaded, x), zoo.predict(model, x), atol=2e-5)
    assert [each.name for each in loaded.layers] == [f"{layer.name}_rank", layer.name]
    assert {type(each) for each in loaded.layers} == {type(layer)}
    per_rank = np.dot(split.weights_per_rank, split.positions)
    assert unitprune.analyze(both).macs == per_rank * split.full_rank


def test_layers_that_a_split_would_change_in_other_ways_are_refused():
    inputs, shared = keras.Input((3, 8)), layers.Dense(8, name="shared")
    x = layers.Conv1D(8, 1, groups=2, name="grouped")(shared(shared(inputs)))
    x = layers.TimeDistributed(layers.Dense(8, name="wrapped"))(x)
    x = layers.Dense(8, kernel_constraint="non_neg", name="constrained")(x)
    model = keras.Model(inputs, layers.Dense(8, name="plain")(x))

    assert unitprune.analyze(model).splittable == ("plain",)
    with pytest.raises(ValueError, match="layer that can be split 'shared'"):
        unitprune.apply_plan(model, Plan(ranks={"shared": 2}))
    with pytest.raises(ValueError, match="can be at most 8, got 9"):
        unitprune.apply_plan(model, Plan(ranks={"plain": 9}))


def test_the_check_catches_a_wrong_split(monkeypatch):
    right = splits.Split.kernels
    monkeypatch.setattr(
        splits.Split, "kernels", lambda *args: [x[::-1] for x in right(*args)]
    )
    model = zoo.chain((5, 5, 3), zoo.conv(4, "a"))

    with pytest.raises(ShrinkError, match="at layer 'a'"):
        unitprune.apply_plan(model, Plan(ranks={"a": 4}))


def test_a_frozen_layer_and_a_sequence_mask_carry_over():
    frozen = layers.Dense(6, name="a", trainable=False)
    embedding = layers.Embedding(9, 4, mask_zero=True)
    model = keras.Sequential([keras.Input((5,), dtype="int32"), embedding, frozen])
    model.add(layers.GlobalAveragePooling1D())
    x = np.array([[1, 2, 0, 0, 0]])

    both = unitprune.apply_plan(model, Plan(ranks={"a": 4}))

    np.testing.assert_allclose(both(x), model(x), atol=1e-6)
    assert [w.path.split("/")[-1] for w in both.trainable_weights] == ["embeddings"]


def test_a_layer_with_bfloat16_weights_is_split():
    model = zoo.chain((6,), layers.Dense(4, dtype="bfloat16", name="half"))
    x = np.eye(6, dtype="float32")

    split = unitprune.apply_plan(model, unitprune.Plan(ranks={"half": 4}))

    found, expected = (np.asarray(each(x), "float32") for each in (split, model))
    np.testing.assert_allclose(found, expected, atol=0.03)
