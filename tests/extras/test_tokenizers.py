"""keras-hub's tokenizers work with the libraries that the extra installs."""

import keras_hub
import numpy as np


def test_gpt2s_tokenizer_merges_pairs_and_gives_the_text_back():
    tokens = ["<|endoftext|>", "a", "b", "Ġ", "ab", "Ġab"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = keras_hub.tokenizers.GPT2Tokenizer(vocabulary, ["a b", "Ġ ab"])

    ids = tokenizer("ab ab ba")

    assert np.asarray(ids).tolist() == [4, 5, 3, 2, 1]
    assert tokenizer.detokenize(ids) == "ab ab ba"
