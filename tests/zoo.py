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
    x = layers.DepthwiseConv2D(3, name="depthwise")(conv(4, "a")(inputs))
    x = layers.Lambda(lambda t: t * 2, name="double")(conv(4, "b")(x))
    return head(inputs, conv(5, "c", activation="sigmoid")(x * 0.5))
