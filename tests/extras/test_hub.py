"""keras-hub's architectures, small and with random weights."""

import keras
import keras_hub
import numpy as np
import pytest

import unitprune
from tests import zoo
from tests.graph.test_model_cases import zero
from unitprune.backend import sublayers

RNG = np.random.default_rng(0)
TEXT = {
    "token_ids": RNG.integers(0, 50, (80, 6)),
    "padding_mask": np.arange(6) < RNG.integers(2, 7, (80, 1)),
}
IMAGES = RNG.normal(size=(80, 16, 16, 3)).astype("float32")
SIZES = {"num_layers": 2, "num_heads": 4, "hidden_dim": 16}
WORDS = {
    "vocabulary_size": 50,
    "intermediate_dim": 24,
    "max_sequence_length": 8,
    **SIZES,
}
MODELS = {
    "vit": lambda: keras_hub.models.ViTImageClassifier(
        keras_hub.models.ViTBackbone((16, 16, 3), 8, mlp_dim=24, **SIZES), 5
    ),
    "distilbert": lambda: keras_hub.models.DistilBertTextClassifier(
        keras_hub.models.DistilBertBackbone(**WORDS), 3
    ),
    "gpt2": lambda: keras_hub.models.GPT2CausalLM(
        keras_hub.models.GPT2Backbone(**WORDS)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_transformers_lose_mlp_units_and_whole_heads(name, tmp_path):
    model, data = zoo.randomized(MODELS[name]()), IMAGES if name == "vit" else TEXT
    free = [
        g for g in unitprune.analyze(model, data).groups if g.maskable and g.width != 16
    ]

    small = unitprune.remove_units(model, {group.name: [1, 2] for group in free}, data)

    small.save(tmp_path / "small.keras")
    loaded = keras.saving.load_model(tmp_path / "small.keras")
    assert sorted(group.width for group in free) == [4, 4, 24, 24]
    for _, layer in sublayers.walk(model):
        if layer.name in ("attention_output", "dense_2", "feedforward_output_dense"):
            zero(layer.kernel, 0, [1, 2])
    np.testing.assert_allclose(loaded(data), model(data), atol=1e-4)
    pruned = unitprune.prune(small, data, keep_macs=0.85, check_scaling=False).model
    assert pruned.count_params() < small.count_params() < model.count_params()


@pytest.mark.parametrize("block", ["basic_block", "bottleneck_block"])
def test_resnets_shrink(block):
    backbone = keras_hub.models.ResNetBackbone(
        [64], [3], [64, 16], [1, 1], [1, 2], block
    )
    model = zoo.randomized(keras_hub.models.ResNetImageClassifier(backbone, 5))

    result = unitprune.prune(model, IMAGES, keep_macs=0.5, check_scaling=False)

    assert result.report.after.macs <= 0.5 * result.report.before.macs
