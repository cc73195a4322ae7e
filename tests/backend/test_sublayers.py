import keras
import numpy as np
import tensorflow as tf

from unitprune.backend import sublayers


class Decoder(keras.Layer):
    """Names its parts as keras-hub's Llama does."""

    def __init__(self):
        super().__init__()
        self._self_attention_layer = keras.layers.Dense(3)
        self._self_attention_scale = 2.0

    def call(self, x):
        return self._self_attention_scale * self._self_attention_layer(x)


def test_a_duplicate_keeps_attributes_named_like_tensorflows_own(tmp_path):
    x, layer = np.ones((2, 4), "float32"), Decoder()
    expected = layer(x).numpy()

    copy = sublayers.duplicate(layer)
    layer._self_attention_layer.kernel.assign(np.zeros((4, 3)))
    checkpoint = tf.train.Checkpoint(copy)
    checkpoint.restore(checkpoint.save(tmp_path / "copy")).assert_consumed()

    np.testing.assert_array_equal(copy(x), expected)
    assert not layer(x).numpy().any()
