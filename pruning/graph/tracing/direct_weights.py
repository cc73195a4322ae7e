"""Keeps the weights that a subclassed model's `call` uses outside of any layer.

An operation on a variable runs at once, so a trace would hold its result as a
constant. Here `call` gets a symbolic tensor in the variable's place, from a stock layer
that holds it. That layer is a `PReLU`: its `alpha` can have any shape, and for an input
of -1 it gives `-alpha`.
"""

import inspect
import types
from typing import Any

import keras

from unitprune.backend import keras_internals, sublayers


class SymbolicWeights:
    """Makes stand-ins for a model and for its parts, during one trace.

    Args:
        model: The model.
        source: One of the trace's inputs. A Functional model needs every tensor to
            descend from one.
    """

    def __init__(self, model: keras.Model, source: keras.KerasTensor) -> None:
        self._model = model
        self._source = source
        self._tensors: dict[int, keras.KerasTensor] = {}

    def stand_in(self, thing: Any) -> Any:
        """A tensor for a float variable, a proxy for a layer, and else the thing."""
        if isinstance(thing, keras.Variable) and "float" in thing.dtype:
            if id(thing) not in self._tensors:
                self._tensors[id(thing)] = self._read(thing)
            return self._tensors[id(thing)]
        if isinstance(thing, keras.Layer):
            return _Proxy(thing, self)
        parts = keras.tree.flatten(thing) if keras.tree.is_nested(thing) else []
        if any(isinstance(x, keras.Variable | keras.Layer) for x in parts):
            return keras.tree.map_structure(self.stand_in, thing)
        return thing

    def _read(self, variable: keras.Variable) -> keras.KerasTensor:
        shape = (1, *variable.shape)
        holder = keras.layers.PReLU(
            alpha_regularizer=variable.regularizer,
            # A pruning mask stays with the original. It wraps the user's constraint.
            alpha_constraint=getattr(variable.constraint, "inner", variable.constraint),
            dtype=self._model.dtype_policy,
            name=f"{variable.name}_weight_{len(self._tensors)}",
        )
        holder.build(shape)
        keras_internals.replace_variable(holder, holder.alpha, variable)

        ops = keras.ops
        one = ops.max(ops.ones_like(self._source, "float32"), keepdims=True)
        ones = ops.broadcast_to(ops.reshape(one, (1,) * len(shape)), shape)
        value = ops.negative(holder(ops.negative(ones)))
        # A scalar keeps an axis of size 1, since the executor expects a first axis.
        return value[0] if len(shape) > 1 else value


class _Proxy:
    """Calls a layer as it is, and gives stand-ins for its attributes."""

    def __init__(self, layer: keras.Layer, weights: SymbolicWeights) -> None:
        object.__setattr__(self, "_proxied", (layer, weights))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance` and `super()` take it for the layer."""
        return type(self._proxied[0])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._proxied[0](*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        layer, weights = self._proxied
        found = getattr(layer, name)
        is_method = inspect.ismethod(found) and found.__self__ is layer
        if is_method and not sublayers.is_stock(found):
            return types.MethodType(found.__func__, self)
        return weights.stand_in(found)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._proxied[0], name, value)
