import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import unitprune
from tests import zoo
from tests.graph.test_model_cases import assert_same, zero
from unitprune.graph.tracing import tracer

RNG = np.random.default_rng(0)
WORDS = np.array(["the", "a", "cat", "dog", "sat", "ran", "on", "mat", "café"], object)
TEXTS = tf.constant([" ".join(RNG.choice(WORDS, n)) for n in RNG.integers(3, 9, 80)])
TABLE = {
    "word": tf.constant(RNG.choice(WORDS, (80, 1))),
    "code": tf.constant(7 * RNG.integers(0, 9, (80, 1))),
    "size": tf.constant(RNG.normal(5, 2, (80, 1)), "float32"),
}


def with_head(inputs, x):
    x = layers.Dense(8, "tanh", name="hidden")(x)
    return keras.Model(inputs, layers.Dense(3, name="out")(x))


def text_model(shape, **options):
    vectorizer = layers.TextVectorization(**options)
    vectorizer.adapt(TEXTS)
    inputs = keras.Input(shape, dtype="string")
    x = vectorizer(inputs)
    if "output_mode" not in options:
        x = layers.Embedding(12, 4, mask_zero=True)(x)
        x = layers.GlobalAveragePooling1D()(x)
    return with_head(inputs, x), tf.reshape(TEXTS, (-1, *shape))


def table_inputs():
    return {k: keras.Input((1,), dtype=x.dtype.name, name=k) for k, x in TABLE.items()}


def lookups():
    inputs = table_inputs()
    encoders = {
        "word": layers.StringLookup(output_mode="one_hot"),
        "code": layers.IntegerLookup(output_mode="multi_hot"),
        "size": layers.Discretization(num_bins=4, output_mode="one_hot"),
    }
    features = [layers.Hashing(5, output_mode="one_hot", salt=3)(inputs["word"])]
    for name, encoder in encoders.items():
        encoder.adapt(TABLE[name])
        features.append(encoder(inputs[name]))
    return with_head(inputs, layers.Concatenate()(features)), TABLE


def feature_space():
    kinds = "string_categorical", "integer_categorical", "float_normalized"
    space = keras.utils.FeatureSpace(
        dict(zip(TABLE, kinds, strict=True)), crosses=[("word", "code")], crossing_dim=8
    )
    space.adapt(tf.data.Dataset.from_tensors(TABLE))
    return with_head(space.get_inputs(), space.get_encoded_features()), TABLE


MODELS = {
    "tokens": lambda: text_model((1,), output_sequence_length=6),
    "tokens of any length": lambda: text_model(()),
    "multi_hot": lambda: text_model((1,), output_mode="multi_hot"),
    "count": lambda: text_model((1,), output_mode="count", ngrams=2, sparse=True),
    "tf_idf": lambda: text_model((), output_mode="tf_idf"),
    "lookups": lookups,
    "feature space": feature_space,
}


@pytest.mark.parametrize("name", MODELS)
def test_what_adapt_learnt_survives_a_cut_and_a_save(name, tmp_path):
    model, x = MODELS[name]()

    unitprune.remove_units(model, {"hidden": [1, 4]}).save(tmp_path / "small.keras")

    zero(model.get_layer("out").kernel, 0, [1, 4])
    assert_same(keras.saving.load_model(tmp_path / "small.keras"), model, x)


@pytest.mark.parametrize("name", ["tokens of any length", "multi_hot", "feature space"])
def test_prune_finds_duplicated_units_behind_a_vocabulary(name):
    model, x = MODELS[name]()
    hidden = model.get_layer("hidden")
    hidden.kernel.assign(np.tile(hidden.kernel.numpy()[:, :4], 2))
    embeddings = [e for e in model.layers if isinstance(e, layers.Embedding)]

    result = unitprune.prune(
        model, x, keep_units=0.75, exclude=[e.name for e in embeddings], round_to=1
    )

    expected = zoo.predict(model, x)
    assert result.model.get_layer("hidden").units < 8
    assert np.std(zoo.predict(result.model, x) - expected) < 0.1 * expected.std()


def test_the_copy_has_a_vocabulary_of_its_own():
    options = {"output_mode": "tf_idf", "max_tokens": 20, "pad_to_max_tokens": True}
    model, x = text_model((1,), **options)
    zero(model.get_layer("out").kernel, 0, [0])

    small = unitprune.remove_units(model, {"hidden": [0]})

    assert small.layers[1] is not model.layers[1]
    assert_same(small, model, x)


def test_texts_shorter_than_a_convolutions_window_may_come_first():
    vectorizer = layers.TextVectorization(vocabulary=list(WORDS))
    inputs = keras.Input((), dtype="string")
    x = layers.Conv1D(4, 5)(layers.Embedding(12, 4)(vectorizer(inputs)))
    model = with_head(inputs, layers.GlobalMaxPooling1D()(x))
    texts = tf.concat([["cat", "dog"], TEXTS], 0)

    small = unitprune.remove_units(model, {"hidden": [0]}, data=texts)

    zero(model.get_layer("out").kernel, 0, [0])
    assert_same(small, model, texts)


def test_a_lookup_that_refuses_unknown_words_needs_real_examples():
    inputs = keras.Input((1,), dtype="string")
    lookup = layers.StringLookup(
        vocabulary=list(WORDS), num_oov_indices=0, output_mode="one_hot"
    )
    model = with_head(inputs, lookup(inputs))

    with pytest.raises(ValueError, match=r"made-up inputs\. Pass `data=`"):
        unitprune.remove_units(model, {"hidden": [0]})
    small = unitprune.remove_units(model, {"hidden": [0]}, data=TABLE["word"])

    zero(model.get_layer("out").kernel, 0, [0])
    assert_same(small, model, TABLE["word"])


def test_a_tensors_shape_follows_the_longest_text():
    model, _ = text_model(())
    network = tracer.trace(model)
    (embedded,) = network.find(model.layers[2].name).outputs

    assert network.shape(embedded, [np.array(["a cat sat", "a"], object)]) == (2, 3, 4)


def test_prune_takes_texts_that_are_longer_than_the_first():
    vectorizer = layers.TextVectorization(vocabulary=list(WORDS))
    inputs = keras.Input((), dtype="string")
    table = layers.Embedding(12, 8)
    x = layers.Conv1D(1, 2)(table(vectorizer(inputs)))
    model = keras.Model(inputs, layers.GlobalMaxPooling1D()(x))
    table.embeddings.assign(np.tile(RNG.normal(size=(12, 4)), 2))
    texts = tf.concat([TEXTS, TEXTS, TEXTS, [" ".join(WORDS) + " cat"] * 2], 0)

    small = unitprune.prune(model, texts, keep_units=0.5).model

    expected = zoo.predict(model, texts)
    assert np.std(zoo.predict(small, texts) - expected) < 0.05 * expected.std()
