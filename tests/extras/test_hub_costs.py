"""Costs of keras-hub's language models, and on PyTorch."""

import keras_hub
import numpy as np
import pytest

import unitprune
from tests import cost_cases

STEPS, WORDS, WIDTH, MLP = 6, 50, 16, 24
TEXT = {
    "token_ids": np.random.default_rng(0).integers(0, WORDS, (40, STEPS)),
    "padding_mask": np.ones((40, STEPS), bool),
}
SIZES = {
    "vocabulary_size": WORDS,
    "num_layers": 2,
    "hidden_dim": WIDTH,
    "intermediate_dim": MLP,
}
HEAD, SCORES = STEPS * WIDTH * WORDS, 2 * STEPS * STEPS * WIDTH


def test_pytorch_counts_every_case():
    cost_cases.check_on("torch")


def test_the_tied_head_of_gpt2_counts_and_a_budget_is_a_share_of_it():
    model = keras_hub.models.GPT2CausalLM(
        keras_hub.models.GPT2Backbone(num_heads=4, max_sequence_length=8, **SIZES)
    )
    block = STEPS * (4 * WIDTH * WIDTH + 2 * WIDTH * MLP) + SCORES

    result = unitprune.prune(model, TEXT, keep_macs=0.75, check_scaling=False)

    heads, units = (
        sum(x.after for x in result.report.widths if x.before == width)
        for width in (4, MLP)
    )
    head = STEPS * 4 * WIDTH * 4 + SCORES // 4
    before, after = result.report.before, result.report.after
    assert before.macs == 2 * block + HEAD
    assert after.macs == heads * head + units * STEPS * 2 * WIDTH + HEAD
    assert 0.7 < after.macs / before.macs <= 0.75
    assert before.params - after.params == (
        (8 - heads) * (4 * WIDTH * 4 + 3 * 4) + (2 * MLP - units) * (2 * WIDTH + 1)
    )


def test_llama_is_counted_and_says_why_its_blocks_stay_whole():
    model = keras_hub.models.LlamaCausalLM(
        keras_hub.models.LlamaBackbone(
            num_query_heads=4, num_key_value_heads=2, **SIZES
        )
    )
    # Keys and values are half as wide as queries, and the MLP has a gate.
    block = STEPS * (3 * WIDTH * WIDTH + 3 * WIDTH * MLP) + SCORES
    block += 2 * STEPS * 2  # Rotary angles of queries and keys: positions by 2 rates.

    analysis = unitprune.analyze(model, TEXT)

    assert (analysis.macs, analysis.uncounted) == (2 * block + HEAD, ())
    assert analysis.params == model.count_params()
    assert sorted(x.macs for x in analysis.whole_layers) == [HEAD, block, block]
    cause = r"'transformer_layer_0' \(LlamaTransformerDecoder\) stays whole: it has a"
    with pytest.raises(ValueError, match=cause):
        unitprune.prune(model, TEXT, keep_macs=0.75)
