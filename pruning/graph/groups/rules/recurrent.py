"""SimpleRNN, GRU, LSTM, Bidirectional and TimeDistributed."""

from typing import Any

import keras
import numpy as np

from unitprune.graph.execution.nodes import refs
from unitprune.graph.groups.flow import Flow, Role
from unitprune.graph.groups.linear import Ids, View
from unitprune.graph.groups.rules import activation, dense
from unitprune.graph.groups.rules.registry import rule
from unitprune.graph.tracing import decomposition


@rule(*decomposition.RECURRENT)
def recurrent(layer: Any, flow: Flow) -> None:
    units = flow.make(layer.units, "units")
    _direction(layer, flow, units, flow.node.sides[0])
    _ends(flow, units)


@rule(keras.layers.Bidirectional)
def bidirectional(layer: keras.layers.Bidirectional, flow: Flow) -> None:
    both = decomposition.directions(layer)
    if not both or both[0].units != both[1].units:
        flow.obstacle = "holds other layers than two equal SimpleRNN, GRU or LSTM"
        return
    # Keras takes the two directions for equally wide, so they lose the same units.
    units = flow.make(both[0].units)
    for field, each, states in zip(
        ("layer", "backward_layer"), both, flow.node.sides, strict=True
    ):
        _direction(each, flow, units, states)
        stored = layer.get_config()[field]
        stored.pop("build_config", None)
        flow.setting(
            field,
            lambda live, x=stored: {
                **x,
                "config": {**x["config"], "units": int(live(units).sum())},
            },  # type: ignore[misc]
        )
    _ends(flow, units)


def _direction(layer: Any, flow: Flow, units: Ids, states: int) -> None:
    """Every gate loses the same units."""
    cell, inputs = layer.cell, flow.consume()
    gates = np.tile(units, cell.kernel.shape[-1] // len(units))
    flow.weight(cell.kernel, (inputs, gates))
    flow.weight(cell.recurrent_kernel, (units, gates))
    flow.weight(cell.bias, (gates,))
    flow.emit(-1, units, states)
    with_bias = None if layer is not flow.node.op else dense.WITH_BIAS
    flow.product(cell.kernel, _bias(cell, 0), inputs, gates, with_bias=with_bias)
    flow.product(
        cell.recurrent_kernel,
        _bias(cell, 1),
        units,
        gates,
        states,
        fit="local",
        with_bias=with_bias,
    )
    functions = cell.activation, getattr(cell, "recurrent_activation", cell.activation)
    if layer.stateful or not all(map(activation.is_elementwise, functions)):
        fault = (
            "is stateful"
            if layer.stateful
            else "has an activation with no pruning rule"
        )
        flow.lock(units, f"{flow.label} {fault}")


def _bias(cell: Any, row: int) -> Any:
    """A GRU has one row of biases for its input, and one for its state."""
    if cell.bias is None or len(cell.bias.shape) == 1:
        return cell.bias
    chosen = np.eye(2, dtype=cell.bias.dtype)[row, :, None]
    return View(
        cell.bias, (cell.bias.shape[1],), lambda x: x[row], lambda x: x * chosen
    )


def _ends(flow: Flow, units: Ids) -> None:
    """The outputs, the final states and any initial ones all have these units."""
    args, kwargs = flow.node.arguments
    for tensor in refs([args[1:2], kwargs.get("initial_state")]):
        flow.tie(units, flow.consume(-1, flow.node.inputs.index(tensor)))
    for tensor in flow.node.outputs:
        flow.emit(
            -1,
            np.tile(units, flow.network.specs[tensor].shape[-1] // len(units)),
            tensor,
        )


@rule(decomposition.States)
def states(piece: decomposition.States, flow: Flow) -> None:
    """The layer's own rule declares all there is to it."""
    flow.facts.role = Role.OTHER
    flow.followed.update(flow.node.inputs)


@rule(decomposition.Fold, decomposition.Unfold)
def over_time(piece: Any, flow: Flow) -> None:
    units, folds = flow.incoming(), isinstance(piece, decomposition.Fold)
    flow.facts.role, flow.obstacle = Role.OTHER, "takes them for time steps"
    flow.followed.update(flow.node.inputs[1:])  # Only their number of steps is read.
    if units is not None and units.axis > folds:
        flow.emit(units.axis + (-1 if folds else 1), flow.consume(units.axis))
