"""Everything in Keras that multiplies matrices, each with its MACs by hand."""

import os
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import layers, ops

import unitprune


class Case(NamedTuple):
    """A function that makes a layer, the shapes of its inputs, and its MACs."""

    make: Callable
    shapes: tuple
    macs: int
    call: Callable = lambda layer, *xs: layer(*xs)


def case(make, shape, macs):
    return Case(make, (shape,), macs)


def listed(layer, *xs):
    return layer(list(xs))


def one_step(states):
    return lambda cell, x: cell(x, [ops.tile(x[:, :1], (1, 4))] * states)[0]


def with_lora():
    layer = layers.Dense(4)
    layer.build((None, 5, 3))
    layer.enable_lora(2)
    return layer


STEPS, IMAGE, PAIR = (5, 3), (7, 7, 4), ((5, 3), (6, 3))
LSTM_STEP, GRU_STEP, SIMPLE_STEP = ((3 + 4) * 4 * gates for gates in (4, 3, 1))
SAME = {"padding": "same"}

LAYERS = {
    "Dense": case(lambda: layers.Dense(4), STEPS, 5 * 3 * 4),
    # Keras multiplies the two factors out in every call.
    "Dense-lora": case(with_lora, STEPS, 5 * 3 * 4 + 3 * 2 * 4),
    "TernaryDense": case(lambda: layers.TernaryDense(4), STEPS, 5 * 3 * 4),
    "EinsumDense": case(
        lambda: layers.EinsumDense("abc,cde->abde", (5, 2, 4)), STEPS, 5 * 3 * 8
    ),
    "EinsumDense-dots": case(
        lambda: layers.EinsumDense("...c,cd->...d", 2), IMAGE, 49 * 4 * 2
    ),
    "ReversibleEmbedding": Case(
        lambda: layers.ReversibleEmbedding(9, 3),
        (STEPS,),
        5 * 3 * 9,
        lambda layer, x: layer(x, reverse=True),
    ),
    "SpectralNormalization": case(
        lambda: layers.SpectralNormalization(layers.Dense(4)), STEPS, 5 * 3 * 4
    ),
    "Conv1D-causal": case(
        lambda: layers.Conv1D(2, 3, padding="causal", dilation_rate=4),
        STEPS,
        5 * 3 * 3 * 2,
    ),
    "Conv2D-strided": case(lambda: layers.Conv2D(6, 3, 2), IMAGE, 9 * 9 * 4 * 6),
    "Conv2D-dilated": case(
        lambda: layers.Conv2D(6, 3, dilation_rate=3, **SAME), IMAGE, 49 * 9 * 4 * 6
    ),
    "Conv2D-grouped": case(
        lambda: layers.Conv2D(6, 3, groups=2), IMAGE, 25 * 9 * 2 * 6
    ),
    "DepthwiseConv1D": case(lambda: layers.DepthwiseConv1D(2), STEPS, 4 * 2 * 3),
    "DepthwiseConv2D": case(
        lambda: layers.DepthwiseConv2D(3, depth_multiplier=2, dilation_rate=2),
        IMAGE,
        9 * 9 * 8,
    ),
    "SeparableConv1D": case(
        lambda: layers.SeparableConv1D(4, 2), STEPS, 4 * (2 * 3 + 3 * 4)
    ),
    "SeparableConv2D": case(
        lambda: layers.SeparableConv2D(5, 3), IMAGE, 25 * (9 * 4 + 4 * 5)
    ),
    "Conv3D": case(lambda: layers.Conv3D(2, 2), (3, 3, 3, 4), 8 * 8 * 4 * 2),
    "SimpleRNN": case(lambda: layers.SimpleRNN(4), STEPS, 5 * SIMPLE_STEP),
    "GRU": case(lambda: layers.GRU(4), STEPS, 5 * GRU_STEP),
    "LSTM": case(lambda: layers.LSTM(4), STEPS, 5 * LSTM_STEP),
    "RNN": case(
        lambda: layers.RNN(layers.GRUCell(4), unroll=True), STEPS, 5 * GRU_STEP
    ),
    "StackedRNNCells": case(
        lambda: layers.RNN([layers.LSTMCell(4), layers.SimpleRNNCell(2)]),
        STEPS,
        5 * (LSTM_STEP + (4 + 2) * 2),
    ),
    "SimpleRNNCell": Case(
        lambda: layers.SimpleRNNCell(4), ((3,),), SIMPLE_STEP, one_step(1)
    ),
    "GRUCell": Case(lambda: layers.GRUCell(4), ((3,),), GRU_STEP, one_step(1)),
    "LSTMCell": Case(lambda: layers.LSTMCell(4), ((3,),), LSTM_STEP, one_step(2)),
    "Bidirectional": case(
        lambda: layers.Bidirectional(layers.LSTM(4)), STEPS, 2 * 5 * LSTM_STEP
    ),
    "TimeDistributed": case(
        lambda: layers.TimeDistributed(layers.Conv1D(2, 3)), IMAGE, 7 * 5 * 3 * 4 * 2
    ),
    "MultiHeadAttention": Case(
        lambda: layers.MultiHeadAttention(2, 4, value_dim=3, dropout=0.1),
        PAIR,
        (5 + 6) * 3 * 8 + (6 + 5) * 3 * 6 + 5 * 6 * (8 + 6),
    ),
    "MultiHeadAttention-axes": Case(
        lambda: layers.MultiHeadAttention(
            2, 3, attention_axes=(2,), output_shape=(2, 2)
        ),
        (IMAGE, IMAGE),
        4 * 49 * 4 * 6 + 49 * 7 * 2 * 6,
    ),
    "GroupQueryAttention": Case(
        lambda: layers.GroupQueryAttention(2, 4, 2),
        PAIR,
        2 * 5 * 3 * 8 + 2 * 6 * 3 * 4 + 5 * 6 * 2 * 8,
    ),
    "Attention": Case(layers.Attention, PAIR, 2 * 5 * 6 * 3, listed),
    # Its scores are sums of tanh, with no product of matrices.
    "AdditiveAttention": Case(layers.AdditiveAttention, PAIR, 5 * 6 * 3, listed),
    "Dot": Case(lambda: layers.Dot(2), PAIR, 5 * 6 * 3, listed),
    "Dot-vectors": Case(lambda: layers.Dot(1), ((3,), (3,)), 3, listed),
    "MelSpectrogram": case(
        lambda: layers.MelSpectrogram(16, 8, num_mel_bins=4), (1600,), 201 * 9 * 4
    ),
    "STFTSpectrogram": case(
        lambda: layers.STFTSpectrogram("real", 8, 4, 8), (32, 1), 7 * 8 * 5
    ),
    "Lambda": case(
        lambda: layers.Lambda(lambda x: ops.einsum("bic,bjc->bij", x, x)),
        STEPS,
        5 * 5 * 3,
    ),
    "Pipeline": case(lambda: layers.Pipeline([layers.Dense(4)]), STEPS, 5 * 3 * 4),
}
for rank in (1, 2, 3):
    LAYERS[f"Conv{rank}DTranspose"] = case(
        lambda rank=rank: getattr(layers, f"Conv{rank}DTranspose")(2, 3, rank),
        (*[4] * rank, 3),
        4**rank * 3**rank * 3 * 2,
    )
    # The input's kernel takes 3 of 4 positions a side, and the state's keeps those.
    LAYERS[f"ConvLSTM{rank}D"] = case(
        lambda rank=rank: getattr(layers, f"ConvLSTM{rank}D")(2, 2),
        (5, *[4] * rank, 3),
        5 * 3**rank * 2**rank * (3 + 2) * 4 * 2,
    )


def square(x):
    return ops.matmul(x, x)


def operation(function, macs, shape=(4, 4)):
    return case(lambda: function, shape, macs)


OPERATIONS = {
    "matmul-vector": operation(lambda x: ops.matmul(x, ops.ones(4)), 16),
    "tensordot": operation(lambda x: ops.tensordot(x, ops.ones((4, 3)), 1), 16 * 3),
    "einsum-three": operation(
        lambda x: ops.einsum("bij,bjk,bkl->bil", x, x, x), 2 * 64
    ),
    "conv": operation(lambda x: ops.conv(x, ops.ones((2, 4, 3))), 3 * 2 * 4 * 3),
    "attention": operation(
        lambda x: ops.dot_product_attention(x, x, x), 2 * 25 * 2 * 4, (5, 2, 4)
    ),
    "resize": operation(lambda x: ops.image.resize(x, (9, 9)), 0, IMAGE),
}
# These run only inside a layer.
CONTROL_FLOW = {
    "fori_loop": operation(
        lambda x: ops.fori_loop(2, 5, lambda i, y: square(y), x), 3 * 64
    ),
    "scan": operation(
        lambda x: ops.scan(lambda y, _: (square(y), y), x, ops.ones((6, 1)))[0], 6 * 64
    ),
    "while_loop": operation(
        lambda x: ops.while_loop(
            lambda i, y: i < 100,
            lambda i, y: (3 * i, square(y)),
            (ops.sum(ops.ones_like(x)), x),
        )[1],
        2 * 64,  # From 16 to 48 and 144.
    ),
    "cond": operation(
        lambda x: ops.cond(
            ops.min(x) < -1, lambda: square(x), lambda: square(square(x))
        ),
        2 * 64,
    ),
}
CASES = {**LAYERS, **OPERATIONS, **CONTROL_FLOW}


class Closed(keras.Layer):
    """Cannot be opened, because its graph would lose the loss."""

    def __init__(self, inner, run, **options):
        super().__init__(**options)
        self.inner, self.run = inner, run

    def call(self, xs):
        self.add_loss(ops.sum(xs[0]))
        return self.run(self.inner, *xs)


def counted(name, closed):
    """The MACs that `analyze` finds for a case, alone or inside a closed layer."""
    make, shapes, _, call = CASES[name]
    inputs, layer = [keras.Input(shape, batch_size=1) for shape in shapes], make()
    outputs = Closed(layer, call)(inputs) if closed else call(layer, *inputs)
    analysis = unitprune.analyze(keras.Model(inputs, outputs))
    assert not analysis.uncounted, name
    return analysis.macs


def every_case():
    """The name of each case that this Keras has, and whether to close it in a layer."""
    return [
        (name, closed)
        for name in CASES
        if name not in LAYERS or hasattr(layers, name.split("-")[0])
        for closed in (False, True)
        if closed or name not in CONTROL_FLOW
    ]


def check_on(backend):
    """Counts every case in a closed layer, in a process with another backend."""
    done = subprocess.run(
        [sys.executable, __file__],
        env={**os.environ, "KERAS_BACKEND": backend},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.split() == [backend]


if __name__ == "__main__":
    # Counts do not depend on weights, and JAX is slow to draw them.
    for kind in (keras.initializers.VarianceScaling, keras.initializers.Orthogonal):
        kind.__call__ = lambda self, shape, dtype=None, **_: np.zeros(shape, dtype)
    for name, closed in every_case():
        right = CASES[name].macs
        # JAX also makes a spectrogram's filters with a small convolution.
        if closed and abs((found := counted(name, closed)) - right) > 0.005 * right:
            sys.exit(f"{name} has {right} MACs, and {found} were counted.")
    print(keras.backend.backend())
