"""Stock layers that do several things, as one operation for each of those.

The pieces compute with the layer's own variables, so that the tensors between them
can be measured. A rebuilt model gets the whole layer again.
"""

import math
from typing import Any

import keras

from unitprune.backend import keras_internals, sequence_masks, sublayers
from unitprune.backend.tensors import Tensor
from unitprune.graph.execution.nodes import Arguments, Piece

_layers = keras.layers
ATTENTION = (_layers.MultiHeadAttention, _layers.GroupQueryAttention)
SEPARABLE = (_layers.SeparableConv1D, _layers.SeparableConv2D)
CONV_LSTM = (_layers.ConvLSTM1D, _layers.ConvLSTM2D, _layers.ConvLSTM3D)
RECURRENT = (_layers.SimpleRNN, _layers.GRU, _layers.LSTM, *CONV_LSTM)


def channel_axis(layer: Any) -> int:
    """The axis of the channels, for a layer with a `data_format`."""
    return 1 if layer.data_format == "channels_first" else -1


def projections(layer: Any) -> dict[str, Any]:
    """An attention layer's dense layers: query, key, value, gate, attention_output."""
    return {
        x.name: x
        for x in sublayers.sublayers(layer)
        if isinstance(x, _layers.EinsumDense)
    }


class Heads(Piece):
    """An attention layer up to its output projection, [..., heads * size]."""

    def call(self, *args: Any, **kwargs: Any) -> Any:
        last = projections(self.layer)["attention_output"]
        swapped: dict[str, Any] = {
            name: _flat
            for name, x in keras_internals.attributes(self.layer).items()
            if x is last
        }
        return keras_internals.shallow_copy(self.layer, **swapped)(
            *args, **{**kwargs, "training": False}
        )

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        whole, *scores = keras.tree.flatten(
            self.layer.compute_output_spec(*args, **kwargs)
        )
        heads, size, _ = projections(self.layer)["attention_output"].kernel.shape
        spec = keras.KerasTensor(
            (*whole.shape[:-1], heads * size), self.layer.compute_dtype
        )
        return (spec, *scores) if scores else spec

    def inner_values(self, query: Any, value: Any, *args: Any, **_: Any) -> list[int]:
        """The scores, the masked scores, and their softmax."""
        heads = projections(self.layer)["query"].kernel.shape[1]
        axes = self.layer.get_config().get("attention_axes")
        keys = [value.shape[axis] for axis in axes] if axes else value.shape[1:-1]
        return [heads * math.prod(x or 1 for x in (*query.shape[:-1], *keys))] * 3


def _flat(x: Tensor) -> Tensor:
    return keras.ops.reshape(x, (*keras.ops.shape(x)[:-2], x.shape[-2] * x.shape[-1]))


class Projection(Piece):
    """An attention layer's output projection."""

    def call(self, x: Tensor) -> Tensor:
        last = projections(self.layer)["attention_output"]
        heads = keras.ops.reshape(x, (*keras.ops.shape(x)[:-1], *last.kernel.shape[:2]))
        return sequence_masks.with_mask(last(heads), sequence_masks.mask_of(x))

    def compute_output_spec(self, x: keras.KerasTensor) -> keras.KerasTensor:
        width = projections(self.layer)["attention_output"].kernel.shape[-1]
        return keras.KerasTensor((*x.shape[:-1], width), x.dtype)


class Depthwise(Piece):
    """The first half of a separable convolution."""

    def call(self, x: Tensor) -> Tensor:
        layer, dtype = self.layer, self.layer.compute_dtype
        return keras.ops.depthwise_conv(
            keras.ops.cast(x, dtype),
            keras.ops.cast(layer.depthwise_kernel, dtype),
            layer.strides,
            layer.padding,
            layer.data_format,
            layer.dilation_rate,
        )

    def compute_output_spec(self, x: keras.KerasTensor) -> keras.KerasTensor:
        shape = list(self.layer.compute_output_shape(x.shape))
        shape[channel_axis(self.layer)] = self.layer.pointwise_kernel.shape[-2]
        return keras.KerasTensor(shape, self.layer.compute_dtype)


class Pointwise(Piece):
    """The second half of a separable convolution."""

    def product(self, x: Tensor, kernel: Tensor) -> Tensor:
        """The 1x1 convolution."""
        return keras.ops.conv(
            x, keras.ops.cast(kernel, x.dtype), data_format=self.layer.data_format
        )

    def call(self, x: Tensor) -> Tensor:
        layer = self.layer
        y = self.product(x, layer.pointwise_kernel)
        if layer.use_bias:
            after = len(y.shape) - 2 if layer.data_format == "channels_first" else 0
            y += keras.ops.reshape(
                keras.ops.cast(layer.bias, y.dtype), (-1, *[1] * after)
            )
        return layer.activation(y)

    def compute_output_spec(self, x: keras.KerasTensor) -> keras.KerasTensor:
        shape = list(x.shape)
        shape[channel_axis(self.layer)] = self.layer.filters
        return keras.KerasTensor(shape, x.dtype)


class Fold(Piece):
    """Makes each time step of `TimeDistributed` an example of its own."""

    def call(self, x: Tensor) -> Tensor:
        folded, mask = (
            keras.ops.reshape(x, (-1, *keras.ops.shape(x)[2:])),
            sequence_masks.mask_of(x),
        )
        if mask is None or len(x.shape) > 3:
            return folded
        return sequence_masks.with_mask(folded, keras.ops.reshape(mask, (-1,)))

    def compute_output_spec(self, x: keras.KerasTensor) -> keras.KerasTensor:
        size = None if None in x.shape[:2] else x.shape[0] * x.shape[1]
        return keras.KerasTensor((size, *x.shape[2:]), x.dtype)


class Unfold(Piece):
    """Gives results the time axis, and the mask, of the input `like`."""

    def call(self, x: Tensor, like: Tensor) -> Tensor:
        shape = (*keras.ops.shape(like)[:2], *keras.ops.shape(x)[1:])
        return sequence_masks.with_mask(
            keras.ops.reshape(x, shape), sequence_masks.mask_of(like)
        )

    def compute_output_spec(self, x: Any, like: Any) -> keras.KerasTensor:
        return keras.KerasTensor((*like.shape[:2], *x.shape[1:]), x.dtype)


class States(Piece):
    """A recurrent layer's state at each step. Only statistics ask for it.

    That is the state after the step. If an initial state is given, it is the one
    before the step, since the recurrent kernel reads the initial state too.
    """

    def call(self, x: Tensor, *initial: Tensor) -> Tensor:
        mask = sequence_masks.mask_of(x)
        layer = self._with_sequences()
        states = layer(x, initial_state=list(initial) or None, training=False)
        if initial:
            first = keras.ops.cast(keras.ops.expand_dims(initial[0], 1), states.dtype)
            states = keras.ops.concatenate([first, states[:, :-1]], axis=1)
        states = keras.ops.flip(states, 1) if layer.go_backwards else states
        return sequence_masks.with_mask(states, mask)

    def compute_output_spec(self, x: Any, *initial: Any) -> keras.KerasTensor:
        shape = self._with_sequences().compute_output_shape(x.shape)
        return keras.KerasTensor(shape, self.layer.compute_dtype)

    def _with_sequences(self) -> Any:
        return keras_internals.shallow_copy(
            self.layer, return_sequences=True, return_state=False, stateful=False
        )


def initial_states(arguments: Arguments) -> list[Any]:
    """The initial states in a recurrent layer's call, the forward layer's first."""
    args, kwargs = arguments
    given = keras.tree.flatten([args[1:2], kwargs.get("initial_state")])
    return [state for state in given if state is not None]


def halves(op: Any) -> tuple[type[Piece], type[Piece]] | None:
    """The two pieces of an attention layer or a separable convolution."""
    kind = sublayers.stock_class(op)
    if kind in SEPARABLE:
        return Depthwise, Pointwise
    if kind in ATTENTION:
        flat_output = len(projections(op)["attention_output"].kernel.shape) == 3
        return (Heads, Projection) if flat_output else None
    return None


def directions(op: Any) -> list[Any]:
    """The stock recurrent layers that a layer is or holds. Empty for any other."""
    both = sublayers.stock_class(op) is _layers.Bidirectional
    found = [op.forward_layer, op.backward_layer] if both else [op]
    return found if all(sublayers.stock_class(x) in RECURRENT for x in found) else []
