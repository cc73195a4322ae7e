import keras
import pytest

from unitprune.utils import checks


def test_a_cause_is_the_layers_own_error_and_not_keras_wrapping():
    class Broken(keras.Layer):
        def call(self, x):
            raise ValueError("No such luck.")

    with pytest.raises(ValueError) as caught:
        Broken()(keras.ops.ones((1, 2)))

    assert checks.cause(caught.value) == "No such luck."


def test_an_error_without_words_is_named_by_its_class():
    assert checks.cause(KeyError()) == "KeyError"
