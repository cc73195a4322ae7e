"""Activations: as layers, as `keras.ops`, and at the end of another layer."""

from typing import Any

import keras

from unitprune.graph.groups.flow import Flow
from unitprune.graph.groups.rules.axes import (
    axes_of,
)
from unitprune.graph.groups.rules.registry import rule

_ELEMENTWISE = (
    *("celu", "elu", "exponential", "gelu", "hard_shrink", "hard_sigmoid"),
    *("hard_silu", "hard_tanh", "leaky_relu", "linear", "log_sigmoid", "mish"),
    *("relu", "relu6", "selu", "sigmoid", "silu", "soft_shrink", "softplus"),
    *("softsign", "sparse_plus", "sparse_sigmoid", "squareplus", "swish", "tanh"),
    "tanh_shrink",
)
_MIXING = ("softmax", "log_softmax", "sparsemax")
_LAYERS = {
    keras.layers.ELU: "elu",
    keras.layers.LeakyReLU: "leaky_relu",
    keras.layers.ReLU: "relu",
}
_OPS = {f"ops.{n.title().replace('_', '')}": n for n in (*_ELEMENTWISE, *_MIXING)}


def _name(function: Any) -> str | None:
    """The name of a library's own activation. A user's function could do anything."""
    if type(function) is keras.layers.ReLU and (
        function.negative_slope or function.threshold
    ):
        return "leaky_relu"  # A repair must not take it for a plain ReLU.
    if type(function) in _LAYERS:
        return _LAYERS[type(function)]
    library = str(getattr(function, "__module__", "")).partition(".")[0]
    name = getattr(function, "__name__", None)
    if (library, name) == ("keras_hub", "gelu_approximate"):
        return "gelu"
    known = library in ("keras", "tensorflow", "jax")
    return name if known and name in (*_ELEMENTWISE, *_MIXING) else None


def is_elementwise(function: Any) -> bool:
    """Whether an activation is known to treat each value on its own."""
    return _name(function) not in (None, *_MIXING)


def ends_with(function: Any, flow: Flow, may_mix: bool = False) -> None:
    """Declares the activation that a layer applies to the units it has emitted.

    Args:
        function: The activation.
        flow: The flow of the layer's call.
        may_mix: Whether a softmax leaves the units inexact, and does not lock them.
            The check of a cut allows that in a linear layer, or one with no weights.
    """
    _declare(_name(function), -1, flow, may_mix)


def _declare(name: str | None, axis: Any, flow: Flow, may_mix: bool = True) -> None:
    flow.activation(name or "unknown")
    units = flow.outgoing()
    if units is None:
        return
    if name is None:
        flow.lock(units.ids, f"{flow.label} has an activation with no pruning rule")
    elif name in _MIXING and units.axis in axes_of(axis, len(flow.output_shape())):
        if may_mix:
            flow.mixes()
        else:
            flow.lock(units.ids, f"{flow.label} ends in a {name} over them")


@rule(keras.layers.Activation)
def activation(layer: keras.layers.Activation, flow: Flow) -> None:
    if _name(layer.activation) == "linear":
        flow.role("routing", passes_shift=True)
        flow.carry()
    else:
        flow.carry("pointwise")
        ends_with(layer.activation, flow, may_mix=True)


@rule(*_LAYERS)
def activation_layer(layer: keras.Layer, flow: Flow) -> None:
    flow.carry("pointwise")
    ends_with(layer, flow)


@rule(keras.layers.Softmax)
def softmax(layer: keras.layers.Softmax, flow: Flow) -> None:
    units = flow.incoming()
    from_end = units.axis - len(flow.output_shape()) if units else 0
    for index in range(1, flow.input_count):
        if units and flow.input_shape(index)[from_end:][:1] == (len(units.ids),):
            flow.obstacle("is given a mask for each of them")
            return
    flow.carry("pointwise")
    _declare("softmax", layer.axis, flow)


@rule(*_OPS)
def activation_op(op: keras.Operation, flow: Flow) -> None:
    flow.carry("pointwise")
    _declare(_OPS[f"ops.{type(op).__name__}"], getattr(op, "axis", -1), flow)


@rule(keras.layers.PReLU)
def prelu(layer: keras.layers.PReLU, flow: Flow) -> None:
    flow.carry("pointwise")
    flow.activation("prelu")
    # Every call declares every axis, so that a shared layer ties or locks them.
    axes = [
        flow.consume(axis) if size > 1 else None
        for axis, size in enumerate(layer.alpha.shape, start=1)
    ]
    flow.weight(layer.alpha, axes)
