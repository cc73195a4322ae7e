import keras
import pytest
import tensorflow as tf
from keras import layers

from unitprune.graph.tracing import tracer

HEADS, LENGTH = 2, 1000


class Closed(keras.Layer):
    """Attention that cannot be opened."""

    def call(self, x):
        heads = tf.stack([x] * HEADS, axis=1)
        scores = tf.nn.softmax(tf.matmul(heads, heads, transpose_b=True))
        return tf.reduce_sum(scores @ heads, axis=1)


@pytest.mark.parametrize(
    "attend",
    [
        lambda x: layers.MultiHeadAttention(HEADS, 4)(x, x),
        lambda x: layers.GroupQueryAttention(4, HEADS, 1)(query=x, value=x),
        lambda x: layers.AdditiveAttention()([x, x]),
        lambda x: Closed()(x),
        lambda x: keras.ops.dot_product_attention(*[x[..., None]] * 3),
    ],
)
def test_chunks_count_the_scores_inside_attention(attend):
    inputs = keras.Input((LENGTH, HEADS))
    network = tracer.trace(keras.Model(inputs, attend(inputs)))

    # An example's scores take 8 MB, and one tensor may take 48 MiB.
    assert network.chunk_size() == 6


def test_large_weights_do_not_make_chunks_small():
    class Wide(layers.Dense):
        def call(self, x):
            return tf.matmul(x, 2 * self.kernel)

    inputs = keras.Input((1000,))

    assert tracer.trace(keras.Model(inputs, Wide(1000)(inputs))).chunk_size() == 512
