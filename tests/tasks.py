"""Small models for every kind of task, with data whose labels they mostly get right.

A model's own noisy predictions are its labels, so that none needs training.
"""

import dataclasses

import keras
import numpy as np
from keras import layers, losses

from tests import zoo

STEPS = 6


@dataclasses.dataclass(frozen=True)
class Head:
    """One output: "binary", "multiclass", "multilabel" or "regression"."""

    task: str
    from_logits: bool = True
    name: str = "out"

    @property
    def width(self):
        return 1 if self.task == "binary" else 4

    def layer(self):
        activation = {"multiclass": "softmax", "regression": None}.get(
            self.task, "sigmoid"
        )
        return layers.Dense(
            self.width,
            None if self.from_logits else activation,
            kernel_initializer=keras.initializers.RandomNormal(stddev=1.5),
            bias_initializer=keras.initializers.Constant(0.05),
            name=self.name,
        )

    def loss(self):
        if self.task == "regression":
            return losses.MeanSquaredError()
        if self.task == "multiclass":
            return losses.SparseCategoricalCrossentropy(self.from_logits)
        return losses.BinaryCrossentropy(self.from_logits)

    def metric(self):
        """What a careful user would compile, and the default for an uncompiled one."""
        if self.task == "regression":
            return keras.metrics.MeanSquaredError(name="figure")
        if self.task == "multiclass":
            return keras.metrics.SparseCategoricalAccuracy(name="figure")
        threshold = 0.0 if self.from_logits else 0.5
        return keras.metrics.BinaryAccuracy(name="figure", threshold=threshold)

    def labels(self, values, rng):
        if self.task == "regression":
            return values + 0.1 * rng.standard_normal(values.shape, np.float32)
        wrong = rng.random(values.shape[:-1]) < 0.05
        if self.task == "multiclass":
            return (values.argmax(axis=-1) + wrong) % self.width
        return ((values > (0 if self.from_logits else 0.5)) ^ wrong[..., None]) * 1


def build(layout, heads, as_dict=False):
    """A model of the layout "table", "pixels", "tokens" or "padded"."""
    if layout in ("tokens", "padded"):
        inputs = keras.Input((STEPS,), dtype="int32")
        normal = keras.initializers.RandomNormal(stddev=1)
        x = layers.Embedding(40, 6, normal, mask_zero=layout == "padded")(inputs)
    else:
        x = inputs = keras.Input((6,) if layout == "table" else (3, 3, 4))
    hidden = layers.Conv2D(32, 1) if layout == "pixels" else layers.Dense(32)
    x = layers.Activation("tanh", name="hidden")(hidden(x))
    outputs = {head.name: head.layer()(x) for head in heads}
    if as_dict:
        return keras.Model(inputs, outputs)
    return keras.Model(
        inputs, list(outputs.values()) if heads[1:] else outputs[heads[0].name]
    )


def inputs_for(model, size, seed):
    rng, shape = np.random.default_rng(seed), model.inputs[0].shape[1:]
    if model.inputs[0].dtype != "int32":
        return rng.standard_normal((size, *shape), np.float32)
    lengths = rng.integers(2, STEPS + 1, size=(size, 1))
    return rng.integers(1, 40, (size, STEPS)) * (np.arange(STEPS) < lengths)


def labelled(model, heads, size, seed):
    """Inputs, and labels in the structure of the model's outputs."""
    x, rng = inputs_for(model, size, seed), np.random.default_rng(seed)
    values = keras.tree.map_structure(np.asarray, model(x))
    if isinstance(values, dict):
        return x, {head.name: head.labels(values[head.name], rng) for head in heads}
    pairs = zip(heads, keras.tree.flatten(values), strict=True)
    return x, keras.tree.pack_sequence_as(values, [h.labels(v, rng) for h, v in pairs])


def compile_for(model, heads, metrics="weighted_metrics"):
    """Compiles each output's loss, and its metric under this argument, if any."""
    is_one = not keras.tree.is_nested(model.output)
    own = {head.name: [head.metric()] for head in heads}
    model.compile(
        loss=heads[0].loss() if is_one else {head.name: head.loss() for head in heads},
        **({metrics: own[heads[0].name] if is_one else own} if metrics else {}),
    )
    return model


def evaluate(model, heads, data, metrics="weighted_metrics"):
    """Each output's metric by `Model.evaluate`, on a copy that shares the weights."""
    copy = compile_for(keras.Model(model.input, model.output), heads, metrics)
    x, y, *weights = data
    found = copy.evaluate(
        x, y, sample_weight=(*weights, None)[0], return_dict=True, verbose=0
    )
    return [found.get(f"{head.name}_figure", found.get("figure")) for head in heads]


def simple(task, from_logits=True, layout="table", size=400):
    """An uncompiled model with one output, its head, and labelled data."""
    head = Head(task, from_logits)
    model = build(layout, [head])
    return model, head, labelled(model, [head], size, 0)


def with_last(model, last):
    """A model with a further layer or function after its output."""
    return keras.Model(model.inputs[0], last(model.outputs[0]))


def squared_error(model, x, y):
    return float(np.square(zoo.predict(model, x) - y).mean())
