"""Small models, each with one structure that the engine must get right."""

import keras
import numpy as np
from keras import layers

MODELS = {}


def model(function):
    MODELS[function.__name__] = lambda: randomized(function())
    return MODELS[function.__name__]


def randomized(net, seed=0):
    """Fresh biases and batch-norm statistics would hide mistakes."""
    rng = np.random.default_rng(seed)
    for weight in net.weights:
        if weight.name in ("moving_variance", "gamma"):
            weight.assign(rng.uniform(0.5, 1.5, weight.shape))
        elif weight.name in ("bias", "beta", "moving_mean", "alpha"):
            weight.assign(rng.normal(0.1, 0.3, weight.shape))
    return net


def batch(net, size=12, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(size, *net.inputs[0].shape[1:])).astype("float32")
    return x, rng.integers(0, net.outputs[0].shape[-1], size)


def predict(net, x):
    return keras.ops.convert_to_numpy(net(x, training=False))


def chain(shape, *parts):
    return keras.Sequential([keras.Input(shape), *parts])


def dense(kernel, bias=0.0, name=None, **options):
    kernel = np.asarray(kernel, "float32")
    return layers.Dense(
        kernel.shape[-1],
        kernel_initializer=keras.initializers.Constant(kernel),
        bias_initializer=keras.initializers.Constant(np.asarray(bias, "float32")),
        name=name,
        **options,
    )


def conv(width, name=None, kernel=3, padding="same", **options):
    return layers.Conv2D(width, kernel, padding=padding, name=name, **options)


def head(inputs, x):
    x = layers.GlobalAveragePooling2D()(x) if len(x.shape) == 4 else x
    return keras.Model(inputs, layers.Dense(3, name="out")(x))


@model
def mlp():
    return chain(
        (5,),
        layers.Dense(8, "sigmoid", name="a"),
        layers.Dropout(0.3),
        layers.Dense(6, "tanh", name="b"),
        layers.Dense(3, "softmax", name="out"),
    )


@model
def convnet():
    return chain(
        (10, 9, 2),
        conv(6, "a", padding="valid", use_bias=False),
        layers.BatchNormalization(),
        layers.LeakyReLU(),
        layers.MaxPooling2D(),
        conv(5, "b", 2, "valid", use_bias=False),
        layers.BatchNormalization(scale=False),
        layers.PReLU(),
        layers.Flatten(),
        layers.Dense(7, "relu", name="c"),
        layers.Dense(3, name="out"),
    )


@model
def padded():
    return chain(
        (9, 9, 2),
        conv(4, "a", activation="elu"),
        layers.ZeroPadding2D(((0, 1), (2, 0))),
        conv(5, "b", strides=2, activation=layers.ReLU(6)),
        layers.AveragePooling2D(2, padding="same"),
        layers.SpatialDropout2D(0.2),
        conv(4, "c", dilation_rate=2, activation="gelu"),
        layers.GlobalMaxPooling2D(keepdims=True),
        layers.Flatten(),
        layers.Dense(3, name="out"),
    )


@model
def pooled():
    return chain(
        (9, 9, 2),
        conv(4, "a", activation="tanh"),
        conv(5, "b"),
        layers.ReLU(),
        layers.MaxPooling2D(3, 2, "same"),
        conv(4, "c", activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dense(3, name="out"),
    )


@model
def norm_after_flatten():
    return chain(
        (4, 3, 2),
        conv(4, "a"),
        layers.Flatten(),
        layers.BatchNormalization(),
        layers.Activation("swish"),
        layers.Dense(3, name="out"),
    )


@model
def channels_first():
    first = {"data_format": "channels_first"}
    return chain(
        # Keras 3.15 adds a bias along the wrong axis if the width equals the units.
        (2, 3, 7),
        conv(4, "a", activation="tanh", **first),
        layers.BatchNormalization(axis=1),
        conv(5, "b", activation="tanh", **first),
        layers.Flatten(**first),
        layers.Dense(3, name="out"),
    )


@model
def residual():
    inputs = keras.Input((6, 6, 2))
    x = layers.ReLU(name="stem")(
        layers.BatchNormalization()(conv(5, "a", kernel=1)(inputs))
    )
    for index in range(2):
        y = conv(4, f"inner_{index}", 1, activation="relu")(x)
        y = layers.BatchNormalization()(conv(5, f"outer_{index}", 1, use_bias=False)(y))
        x = layers.Activation("tanh", name=f"sum_{index}")(layers.Add()([x, y]))
    return head(inputs, x)


@model
def preactivation():
    """No consumer has a bias, so means must travel through sums to batch norms."""
    inputs = keras.Input((4, 4, 2))
    x = conv(5, "a", use_bias=False)(inputs)
    for index in range(2):
        y = keras.ops.relu(layers.BatchNormalization()(x))
        y = conv(4, f"inner_{index}", 1, use_bias=False)(y)
        y = keras.ops.sigmoid(layers.BatchNormalization()(y))
        x = x + conv(5, f"outer_{index}", 1, use_bias=False)(y)
    x = layers.AveragePooling2D(2)(x + 0.5)
    return head(inputs, layers.ReLU()(layers.BatchNormalization()(x)))


@model
def linear_bottleneck():
    return chain(
        (4,),
        layers.Dense(6, "sigmoid", name="a"),
        layers.Dense(4, use_bias=False, name="b"),
        layers.Dense(3, name="out"),
    )


@model
def nested():
    inputs = keras.Input((6, 6, 2))
    block = keras.Sequential(
        [conv(4, "a"), layers.BatchNormalization(), layers.ReLU()], name="block"
    )
    inner_inputs = keras.Input((6, 6, 5))
    inner = keras.Model(
        inner_inputs, conv(5, "b")(block(inner_inputs)) + inner_inputs, name="inner"
    )
    return head(inputs, inner(conv(5, "a", activation="relu")(inputs), training=False))


@model
def shared():
    inputs, twice = keras.Input((4,)), layers.Dense(5, "tanh", name="twice")
    left, right = (layers.Dense(6, "sigmoid", name=name)(inputs) for name in "ab")
    return head(inputs, layers.Add()([twice(left), twice(right)]))


@model
def shared_model():
    inputs = keras.Input((4,))
    squash = keras.Sequential(
        [keras.Input((6,)), layers.Activation("tanh")], name="squash"
    )
    left, right = (squash(layers.Dense(6, name=name)(inputs)) for name in "ab")
    return head(inputs, layers.Dense(4, name="c")(left) + layers.Dense(4)(right))


@model
def partly_unknown():
    inputs = keras.Input((6, 6, 2))
    x = layers.SpectralNormalization(conv(4), name="wrapped")(conv(4, "a")(inputs))
    x = layers.Lambda(lambda t: t * 2, name="double")(conv(4, "b")(x))
    return head(inputs, conv(5, "c", activation="sigmoid")(x * 0.5))


@model
def concatenated():
    inputs = keras.Input((4, 4, 2))
    a, b = (
        conv(4, "a", activation="tanh")(inputs),
        conv(6, "b", activation="sigmoid")(inputs),
    )
    x = layers.BatchNormalization()(layers.Concatenate()([a, b, a]))
    x = keras.ops.concatenate([inputs, x, conv(4, "c", 1)(x)], axis=-1)
    return head(inputs, conv(4, "d", 1, activation="tanh")(x))


@model
def sliced():
    inputs = keras.Input((5,))
    gate, value = keras.ops.split(layers.Dense(12, name="a")(inputs), 2, axis=-1)
    x = layers.Dense(10, "tanh", name="b")(keras.ops.sigmoid(gate) * value)
    halves = [
        layers.Dense(4, name=name)(part)
        for name, part in zip("cd", (x[:, :4], x[..., 4:]), strict=True)
    ]
    return head(
        inputs,
        keras.ops.tanh(
            layers.Concatenate()(halves) - layers.Dense(8, name="e")(inputs)
        ),
    )


@model
def inverted_residual():
    inputs = keras.Input((6, 6, 2))
    stream = conv(4, "a", 1)(inputs)
    x = layers.DepthwiseConv2D(
        3, padding="same", depth_multiplier=2, activation="relu"
    )(conv(6, "b", 1, activation="hard_silu")(stream))
    gate = conv(4, "squeeze", 1, activation="tanh")(
        keras.ops.mean(x, (1, 2), keepdims=True)
    )
    x = layers.Multiply()([x, conv(12, "excite", 1, activation="sigmoid")(gate)])
    x = layers.BatchNormalization()(conv(4, "c", 1, use_bias=False)(x)) + stream
    return head(inputs, layers.SeparableConv2D(5, 3, 2, activation="tanh", name="d")(x))


@model
def grouped():
    return chain(
        (5, 5, 2),
        conv(8, "a", activation="sigmoid"),
        conv(12, "b", groups=2, activation="tanh"),
        conv(12, "each", groups=12),
        layers.GroupNormalization(-1),
        layers.GlobalMaxPooling2D(),
        layers.Dense(3, name="out"),
    )


@model
def unet():
    inputs = keras.Input((5, 5, 2))
    skip = conv(4, "a", activation="tanh")(inputs)
    x = conv(6, "b", strides=2, activation="tanh")(skip)
    x = layers.Conv2DTranspose(
        5, 3, 2, "same", output_padding=1, activation="tanh", name="c"
    )(x)
    x = layers.Concatenate()([layers.Cropping2D(((0, 1), (1, 0)))(x), skip])
    return head(inputs, conv(4, "d", activation="tanh")(layers.UpSampling2D()(x)))


@model
def reshaped():
    inputs = keras.Input((6,))
    x = layers.Reshape((2, 2, 5))(layers.Dense(20, "tanh", name="a")(inputs))
    x = keras.ops.reshape(conv(16, "b", activation="tanh")(x), (-1, 2, 2, 2, 2, 4))
    x = keras.ops.reshape(keras.ops.transpose(x, (0, 1, 3, 2, 4, 5)), (-1, 4, 4, 4))
    x = layers.Permute((3, 1, 2))(
        conv(4, "c", activation="tanh")(x) * np.arange(1, 5, dtype="float32")
    )
    return head(inputs, layers.Reshape((-1,))(keras.ops.max(x, axis=-1)))


@model
def other_ranks():
    inputs = keras.Input((3, 3, 3, 2))
    x = layers.Conv3DTranspose(4, 2, activation="tanh", name="b")(
        layers.Conv3D(4, 2, name="a")(inputs)
    )
    x = layers.Reshape((27, 4))(x)
    x = layers.Conv1D(
        5, 3, padding="causal", dilation_rate=2, activation="tanh", name="c"
    )(x)
    x = layers.SeparableConv1D(4, 2, name="d")(layers.DepthwiseConv1D(2)(x))
    return head(inputs, layers.GlobalAveragePooling1D()(x))


@model
def recurrent():
    return chain(
        (5, 3),
        layers.Masking(),
        layers.TimeDistributed(layers.Dense(4, "tanh", name="a")),
        layers.Bidirectional(layers.LSTM(4, return_sequences=True), name="b"),
        layers.GRU(5, return_sequences=True, name="c"),
        layers.Dense(4, "tanh", name="d"),
        layers.SimpleRNN(4, name="e"),
        layers.Dense(3, name="out"),
    )


@model
def video():
    frames = keras.Sequential(
        [conv(4, "a", activation="tanh"), layers.GlobalAveragePooling2D()]
    )
    last = layers.Flatten(), layers.Dense(3, name="out")
    return chain((3, 4, 4, 2), layers.TimeDistributed(frames), *last)


@model
def attention():
    inputs = keras.Input((4, 3))
    x = layers.EinsumDense("...c,cd->...d", 6, "tanh", "d", name="a")(inputs)
    x = x + layers.MultiHeadAttention(4, 3, name="b")(x, x, use_causal_mask=True)
    x = layers.GroupQueryAttention(2, 8, 4, name="c")(x, x[:, 1:])
    return head(inputs, layers.GlobalAveragePooling1D()(x))


@model
def attention_by_hand():
    inputs = keras.Input((4, 3))
    q, k, v = (
        layers.Reshape((4, 4, 2))(layers.Dense(8, name=name)(inputs)) for name in "qkv"
    )
    weights = keras.ops.softmax(keras.ops.einsum("bthd,bshd->bhts", q, k) / 2**0.5)
    x = keras.ops.matmul(weights, keras.ops.transpose(v, (0, 2, 1, 3)))
    x = layers.EinsumDense("bthd,hdm->btm", (4, 5), "tanh", "m", name="a")(
        keras.ops.swapaxes(x, 1, 2)
    )
    return head(inputs, layers.Flatten()(x))


@keras.saving.register_keras_serializable("zoo")
class Block(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.up, self.down = (
            layers.Dense(6, "tanh", name="up"),
            layers.Dense(4, name="down"),
        )
        self.dropout = layers.Dropout(0.5)

    def build(self, shape):
        self.up.build(shape)
        self.down.build((*shape[:-1], 6))

    def call(self, x, training=None):
        return x + self.dropout(self.down(self.up(x)), training=training)


@model
def composite():
    blocks = Block(name="first"), Block(name="second")
    return chain((5,), layers.Dense(4, name="a"), *blocks, layers.Dense(3, name="out"))


@model
def pixel_shuffle():
    inputs = keras.Input((4, 4, 2))
    x = keras.ops.space_to_depth(conv(4, "a", activation="tanh")(inputs), 2)
    x = keras.ops.depth_to_space(conv(20, "b", 1, activation="sigmoid")(x), 2)
    return head(inputs, conv(4, "c", activation="tanh")(x))


def with_lora(layer, rank=2):
    """Gives a built layer an adapter that is not zero."""
    layer.enable_lora(rank, 3, b_initializer=keras.initializers.HeUniform(0))


@model
def lora():
    net = chain(
        (4, 3),
        layers.Conv1D(6, 2, activation="tanh", name="a"),
        layers.EinsumDense("abc,cd->abd", (3, 5), "tanh", "d", name="b"),
        layers.Flatten(),
        layers.Dense(4, "sigmoid", name="c"),
        layers.Dense(3, name="out"),
    )
    for name in ("a", "b", "c", "out"):
        with_lora(net.get_layer(name))
    return net


@model
def conv_lstm():
    inputs = keras.Input((2, 5, 2))
    x = layers.TimeDistributed(layers.Conv1D(4, 1, activation="sigmoid", name="a"))(
        inputs
    )
    x = layers.ConvLSTM1D(5, 2, strides=2, name="b")(x)
    return head(inputs, layers.Flatten()(x))


@model
def encoder_decoder():
    inputs = keras.Input((4, 3))
    _, state = layers.GRU(5, return_state=True, name="encoder")(inputs[:, :2])
    decoder = layers.GRU(5, name="decoder")
    return head(inputs, decoder(inputs[:, 2:], initial_state=state))


@model
def dot_products():
    inputs = keras.Input((5,))
    a, b = (layers.Dense(6, name=name)(inputs) for name in "ab")
    c, d = (layers.Dense(5, "tanh", name=name)(inputs) for name in "cd")
    both = layers.Dot(1)([a, b]), keras.ops.sum(c * d, axis=1, keepdims=True)
    return head(inputs, layers.Concatenate()(both))
