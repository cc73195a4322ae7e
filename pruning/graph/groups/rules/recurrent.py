"""SimpleRNN, GRU, LSTM, ConvLSTM, Bidirectional and TimeDistributed."""

import functools
import math
from typing import Any

import keras
import numpy as np

from unitprune.graph.groups.flow import Flow, Ids, Kernel, Live
from unitprune.graph.groups.rules import activation, dense
from unitprune.graph.groups.rules.axes import kept_count, without
from unitprune.graph.groups.rules.registry import rule
from unitprune.graph.tracing import decomposition
from unitprune.graph.tracing.decomposition import channel_axis


def _is_convolutional(layer: Any) -> bool:
    return isinstance(layer, decomposition.CONV_LSTM)


def _width_field(layer: Any) -> str:
    return "filters" if _is_convolutional(layer) else "units"


def _unit_axis(layer: Any) -> int:
    """It counts from the end, so that it holds with a time axis and without."""
    if _is_convolutional(layer) and layer.data_format == "channels_first":
        return -1 - len(layer.kernel_size)
    return -1


@rule(*decomposition.RECURRENT)
def recurrent(layer: Any, flow: Flow) -> None:
    field = _width_field(layer)
    units = flow.make(getattr(layer, field), field)
    _declare_direction(layer, flow, units, 0, dense.WITH_BIAS)
    _declare_ends(flow, units, _unit_axis(layer))


@rule(keras.layers.Bidirectional)
def bidirectional(layer: keras.layers.Bidirectional, flow: Flow) -> None:
    both = decomposition.directions(layer)
    kinds = {(getattr(x, _width_field(x)), _unit_axis(x)) for x in both}
    if len(kinds) != 1:
        flow.obstacle("holds other layers than two stock recurrent ones of one width")
        return
    # Keras takes the two directions for equally wide, so they lose the same units.
    ((width, axis),) = kinds
    units = flow.make(width)

    def narrowed(stored: dict[str, Any], field: str, live: Live) -> dict[str, Any]:
        config = {**stored["config"], field: kept_count(live, units)}
        return {**stored, "config": config}

    for direction, key in enumerate(("layer", "backward_layer")):
        _declare_direction(both[direction], flow, units, direction, None)
        stored = layer.get_config()[key]
        stored.pop("build_config", None)
        field = _width_field(both[direction])
        flow.setting(key, functools.partial(narrowed, stored, field))
    _declare_ends(flow, units, axis)


def _declare_direction(
    layer: Any, flow: Flow, units: Ids, direction: int, with_bias: Any
) -> None:
    """Every gate loses the same units."""
    cell, axis = layer.cell, _unit_axis(layer)
    inputs = flow.consume(axis)
    gates = np.tile(units, cell.kernel.shape[-1] // len(units))
    flow.weight(cell.kernel, (inputs, gates))
    flow.weight(cell.recurrent_kernel, (units, gates))
    flow.weight(cell.bias, (gates,))
    flow.emit_state(axis, units, direction)

    product = _convolution(layer, flow) if _is_convolutional(layer) else flow.product
    product(cell.kernel, _bias(cell, flow, 0), inputs, gates, with_bias=with_bias)
    product(
        cell.recurrent_kernel,
        _bias(cell, flow, 1),
        units,
        gates,
        state=direction,
        fit="local",
        with_bias=with_bias,
    )

    functions = cell.activation, getattr(cell, "recurrent_activation", cell.activation)
    if layer.stateful:
        flow.lock(units, f"{flow.label} is stateful")
    elif not all(map(activation.is_elementwise, functions)):
        flow.lock(units, f"{flow.label} has an activation with no pruning rule")


def _convolution(layer: Any, flow: Flow) -> Any:
    """`flow.product` for a ConvLSTM, which convolves each time step."""
    axis, window = _unit_axis(layer), tuple(layer.kernel_size)
    batch, steps, *frame = flow.input_shape()
    state_shape = layer.cell.compute_output_shape((batch, *frame))[0]
    positions = batch, steps, *without(state_shape, channel_axis(layer))[1:]

    def declare(
        kernel: Any, bias: Any, inputs: Ids, gates: Ids, **details: Any
    ) -> None:
        options = {"padding": "same", "data_format": layer.data_format}
        if "state" not in details:
            options.update(
                padding=layer.padding,
                strides=layer.strides,
                dilation_rate=layer.dilation_rate,
            )

        def convolve(x: Any, matrix: Any) -> Any:
            frames = keras.ops.reshape(x, (-1, *x.shape[2:]))
            filters = keras.ops.reshape(matrix, (*window, -1, matrix.shape[-1]))
            y = keras.ops.conv(frames, filters, **options)
            return keras.ops.reshape(y, (-1, keras.ops.shape(x)[1], *y.shape[1:]))

        flow.product(
            flow.view(kernel, (-1, len(gates))),
            bias,
            np.tile(inputs, math.prod(window)),
            gates,
            positions=positions,
            product=convolve,
            axis=axis,
            kind="conv",
            window=window,
            **details,
        )

    return declare


def _bias(cell: Any, flow: Flow, row: int) -> Kernel | None:
    """A GRU has one row of biases for its input, and one for its state."""
    if cell.bias is None or len(cell.bias.shape) == 1:
        return cell.bias
    one_hot = np.eye(2, dtype=cell.bias.dtype)[row, :, None]
    return flow.view(
        cell.bias,
        cell.bias.shape[1:],
        lambda x: x[row],
        lambda x: keras.ops.multiply(x, one_hot),
    )


def _declare_ends(flow: Flow, units: Ids, axis: int) -> None:
    """The outputs, the final states and any initial ones all have these units."""
    for state in decomposition.initial_states(flow.arguments):
        if flow.is_tensor(state):
            flow.tie(units, flow.consume(axis, flow.index_of(state)))
        else:
            flow.lock(units, f"{flow.label} starts from a constant state")
    for index in range(flow.output_count):
        directions = flow.output_shape(index)[axis] // len(units)
        flow.emit(axis, np.tile(units, directions), index)


@rule(decomposition.States)
def states(piece: decomposition.States, flow: Flow) -> None:
    """The recurrent layer's own rule declares the units of its states."""
    flow.role("other")
    for index in range(flow.input_count):
        flow.ignore(index)


@rule(decomposition.Fold, decomposition.Unfold)
def time_distributed(piece: Any, flow: Flow) -> None:
    flow.role("other")
    flow.obstacle("takes them for time steps")
    folds = isinstance(piece, decomposition.Fold)
    if not folds:
        flow.ignore(1)  # Only its number of steps is read.
    units = flow.incoming()
    if units is not None and units.axis > (1 if folds else 0):
        flow.emit(units.axis + (-1 if folds else 1), flow.consume(units.axis))
