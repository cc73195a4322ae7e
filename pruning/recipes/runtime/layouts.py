"""Which axes of a weight are its inputs and its outputs, by its layer's rule."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from unitprune.backend import keras_internals
from unitprune.graph.groups import discovery, rules
from unitprune.graph.groups.flow import Facts, Weight
from unitprune.graph.groups.linear import Ids
from unitprune.graph.groups.structure import Structure
from unitprune.graph.tracing import decomposition
from unitprune.recipes.runtime.selectors import Parameter

INPUTS, OUTPUTS = 1, 2
# The positions that a layer is traced with, where it leaves their number open.
# More would cost memory, and fewer might not hold a long kernel.
_OPEN_POSITIONS = 4096


@dataclasses.dataclass(frozen=True)
class Layout:
    """How to see a weight as [positions, inputs, outputs].

    Attributes:
        shape: The weight's shape.
        order: Its axes, in the order of that view.
        sizes: The shape of the view.
        filters: The axes of the view that tell one filter from another.
        channels: Likewise for input channels. Empty if the weight reads none.
    """

    shape: tuple[int, ...]
    order: tuple[int, ...]
    sizes: tuple[int, int, int]
    filters: tuple[int, ...] = (OUTPUTS,)
    channels: tuple[int, ...] = (INPUTS,)

    @classmethod
    def of(
        cls, shape: Sequence[int], inputs: Sequence[int], outputs: Sequence[int]
    ) -> "Layout":
        """From the axes of the inputs and of the outputs. The rest are positions."""
        rest = [x for x in range(len(shape)) if x not in (*inputs, *outputs)]
        positions, rows, columns = (
            math.prod(shape[x] for x in axes) for axes in (rest, inputs, outputs)
        )
        return cls(tuple(shape), (*rest, *inputs, *outputs), (positions, rows, columns))

    @classmethod
    def flat(cls, shape: Sequence[int]) -> "Layout":
        """One value for each output, as in a bias."""
        return dataclasses.replace(cls.of(shape, (), range(len(shape))), channels=())

    def read(self, weights: np.ndarray) -> np.ndarray:
        """The view of an array that has the weight's shape."""
        return weights.transpose(self.order).reshape(self.sizes)

    def write(self, viewed: np.ndarray) -> np.ndarray:
        """Back from the view to the weight's shape."""
        moved = viewed.reshape([self.shape[axis] for axis in self.order])
        return moved.transpose([self.order.index(x) for x in range(len(self.shape))])


def find(parameter: Parameter) -> Layout:
    """A parameter's layout. Refuses one that no rule declares.

    Its layer is traced alone, so the model around it need not be traceable.
    """
    variable = parameter.variable
    if len(variable.shape) < 2 or variable.name == "bias":
        return Layout.flat(variable.shape)
    # The rule of a recurrent cell's weights is that of the layer around it.
    for layer in filter(_has_rule, reversed(parameter.layers[-2:])):
        structure = _alone(layer)
        if structure and id(variable) in structure.weights:
            facts = next(
                each
                for each in structure.facts.values()
                if any(declared is variable for declared in each.variables)
            )
            return _declared(structure.weights[id(variable)], facts)
    raise ValueError(
        f"this mask type needs the inputs and outputs of {parameter.name}, and no rule "
        f"declares them for its {type(parameter.layers[-1]).__name__}. Leave it out of "
        "`params`, use `mask_type: unstructured`, or add a rule with `unitprune.rule`."
    )


def _has_rule(layer: keras.Layer) -> bool:
    return bool(rules.find_rule(layer) or decomposition.halves(layer))


def _alone(layer: keras.Layer) -> Structure | None:
    """The structure of a model of just this layer, unless a call needs more."""
    built = layer.get_build_config() or {}
    shapes = [shape for shape in built.get("shapes_dict", built).values() if shape]
    # An embedding can be built with no shape.
    arguments = [_inputs(shape) for shape in shapes or [(None, None)]]
    # A copy with the same variables, as a call would add to the layer's own graph.
    copy = keras_internals.duplicate(layer, {id(v): v for v in layer.variables})
    try:
        outputs = copy(*arguments)
    except (TypeError, ValueError):  # A recurrent cell, for one, wants its states.
        return None
    model = keras.Model(keras.tree.flatten(arguments), outputs, name="alone")
    return discovery.open_model(model, None)[0]


def _inputs(shapes: Any) -> Any:
    """Symbolic inputs for a shape, or for a list or dict of shapes."""
    if isinstance(shapes, dict):
        return {key: _inputs(shape) for key, shape in shapes.items()}
    if isinstance(shapes[0], list | tuple):
        return list(map(_inputs, shapes))
    batch, *sizes = shapes
    side = round(_OPEN_POSITIONS ** (1 / max(1, sizes.count(None))))
    return keras.Input([size or side for size in sizes], batch)


def _declared(weight: Weight, facts: Facts) -> Layout:
    """The layout that follows from the units on each axis, and the layer's cost."""
    shape = tuple(weight.variable.shape)
    carrying = {axis: ids for axis, ids in enumerate(weight.axes) if ids is not None}
    factors = [ids for cost in facts.macs or () for ids in cost.factors]
    made = [axis for axis, ids in carrying.items() if _among(ids, facts.made)]
    if not made and len(carrying) == len(factors) == 1:
        # Depthwise: each input channel has outputs of its own.
        positions, channels = math.prod(shape[: min(carrying)]), len(factors[0])
        sizes = positions, channels, math.prod(shape) // (positions * channels)
        return Layout(shape, tuple(range(len(shape))), sizes, (INPUTS, OUTPUTS))
    if not made and not factors:
        return Layout.flat(shape)
    # A recurrent kernel has its own units on both sides, and outputs come last.
    # Axes with no units that follow them, such as a head's size, are outputs too.
    first = made[-1] if made else len(shape)
    outputs = [x for x in range(first, len(shape)) if x == first or x not in carrying]
    inputs = [
        axis
        for axis, ids in carrying.items()
        if axis not in outputs and (not factors or _among(ids, factors))
    ]
    if inputs:
        return Layout.of(shape, inputs, outputs)
    # A table is looked up by row, so patterns run along a row and erase none.
    rows = [axis for axis in range(len(shape)) if axis not in outputs]
    return dataclasses.replace(Layout.of(shape, outputs, rows), filters=(INPUTS,))


def _among(ids: Ids, runs: Sequence[Ids]) -> bool:
    return any(np.isin(ids, run).all() for run in runs)
