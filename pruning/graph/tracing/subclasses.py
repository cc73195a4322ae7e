"""Opens a subclassed model or a composite layer into a graph of its parts."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from unitprune.backend import keras_internals, sublayers
from unitprune.graph.execution.nodes import Arguments, Ref, fill
from unitprune.graph.tracing import calls, direct_weights, hub
from unitprune.utils import checks

# Composite layers that have a rule. Like leaf modules in torch.fx, they stay whole.
LEAF_CLASSES: set[type] = set()
# `call` may compute with the batch size. A prime one can be recognised afterwards.
_BATCH = 101
DRAWS = "changes a variable, or draws random numbers, in `call`"


class CannotOpen(ValueError):
    """Says why, as the rest of a sentence that starts with the layer."""


@dataclasses.dataclass(frozen=True, eq=False)
class Opened:
    """What a `call` does at inference.

    Attributes:
        view: A Functional model of the same parts.
        passing: The calls, by number, that are handed the caller's `training`.
        losses: What the graph lacks of the behaviour in training.
    """

    view: keras.Model
    passing: frozenset[int]
    losses: tuple[str, ...]

    def generalized(
        self, number: int, op: Any, arguments: Arguments
    ) -> tuple[Any, Arguments]:
        """One of its calls, without the batch size and the `training` of the trace."""
        args, kwargs = keras.tree.map_structure(_constant, arguments)
        if number in self.passing:
            kwargs = {key: x for key, x in kwargs.items() if key != "training"}
        first: Any = next(iter(getattr(op, "newshape", ())), None)
        if checks.is_integer(first) and first % _BATCH == 0:
            op = type(op)((-1, *op.output.shape[1:]))
        return op, (args, kwargs)


def _constant(x: Any) -> Any:
    is_array = isinstance(x, keras.Variable) or keras.ops.is_tensor(x)
    return keras.ops.convert_to_numpy(x) if is_array else x


def is_composite(op: Any) -> bool:
    """Whether `op` holds layers, and has a `call` that is not from a stock layer."""
    if not isinstance(op, keras.Layer) or sublayers.is_stock(type(op).call):
        return False
    bases = (kind for kind in type(op).__mro__ if sublayers.is_stock(kind))
    plain = next(bases) is keras.Layer or isinstance(op, keras.Model)
    return plain and bool(sublayers.sublayers(op))


def open_call(
    layer: keras.Layer, arguments: Arguments, declared: Any, is_root: bool = False
) -> Opened:
    """Traces a layer's `call`.

    Args:
        layer: The layer or model. It is left as it is.
        arguments: The call's, with a `Ref` for each tensor.
        declared: A spec for each of those tensors, in the structure that the
            graph's inputs should have.
        is_root: Whether it is the whole model, which cannot stay closed. Weights
            that it uses directly then become part of the graph.
    """
    if is_root:
        with contextlib.suppress(CannotOpen):  # As when `call` assigns a variable.
            return _open(layer, arguments, declared, symbolic_weights=True)
    return _open(layer, arguments, declared, symbolic_weights=False)


def _open(
    layer: keras.Layer, arguments: Arguments, declared: Any, symbolic_weights: bool
) -> Opened:
    losses: list[str] = []
    trace = functools.partial(
        _trace, layer, arguments, declared, losses, symbolic_weights
    )
    takes_training = "training" in inspect.signature(layer.call).parameters
    is_mode_fixed = not takes_training or arguments[1].get("training") is not None
    view = trace(training=None if is_mode_fixed else False)
    passing: set[int] = set()
    if not is_mode_fixed:
        try:
            in_training = _listing(trace(training=True))
        except CannotOpen:
            in_training = []
        passing = _passing_calls(_listing(view), in_training, losses)
    used = {id(w) for op in view.operations for w in getattr(op, "weights", ())}
    if loose := [
        w.name for w in layer.weights if id(w) not in used and "float" in w.dtype
    ]:
        losses.append(
            f"uses weights outside its layers' calls ({checks.listing(loose)})"
        )
    if layer.activity_regularizer is not None:
        losses.append("has an activity regulariser")
    return Opened(view, frozenset(passing), tuple(dict.fromkeys(losses)))


class _Listed(NamedTuple):
    """A call in a graph: what it computes, and the `training` that it is given."""

    identity: Any
    training: bool | None


def _passing_calls(
    at_inference: Sequence[_Listed], in_training: Sequence[_Listed], losses: list[str]
) -> set[int]:
    """The calls that are handed the caller's `training`. Notes other differences."""
    if [x.identity for x in in_training] != [x.identity for x in at_inference]:
        losses.append("does something else in training")
    # If the traces cannot be compared, any explicit False is taken for the caller's.
    return {
        number
        for number, call in enumerate(at_inference)
        if call.training is False and (losses or in_training[number].training is True)
    }


def _trace(
    layer: keras.Layer,
    arguments: Arguments,
    declared: Any,
    losses: list[str],
    symbolic_weights: bool,
    training: bool | None,
) -> keras.Model:
    inputs = keras.tree.map_structure(
        lambda x: keras.Input(
            batch_shape=(_BATCH, *x.shape[1:]), dtype=x.dtype, name=x.name
        ),
        declared,
    )
    args, kwargs = fill(arguments, keras.tree.flatten(inputs))
    if training is not None:
        kwargs = {**kwargs, "training": training}
    # Whatever `call` stores goes to a copy, and whatever it assigns to the scope.
    copy = keras_internals.shallow_copy(
        layer, add_loss=lambda loss: losses.append("calls `add_loss`")
    )
    if symbolic_weights:
        source = keras.tree.flatten(inputs)[0]
        copy = direct_weights.SymbolicWeights(layer, source).stand_in(copy)
    call: Callable[..., Any] = hub.replacement(layer) or type(layer).call
    try:
        with keras.StatelessScope() as scope, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            view = keras.Model(inputs, call(copy, *args, **kwargs), name=layer.name)
    except Exception as error:  # A user's `call` can raise anything.
        cause = checks.cause(error)
        raise CannotOpen(f"has a `call` that cannot be traced ({cause})") from None
    if scope.state_mapping:
        losses.append(DRAWS)
    return view


def _listing(view: keras.Model) -> list[_Listed]:
    """A graph's calls, in a form that can be compared between traces."""
    found, numbers = [], itertools.count()

    def describe(x: Any) -> Any:
        x = _constant(x)
        return x.tobytes() if isinstance(x, np.ndarray) else repr(x)

    def record(op: Any, arguments: Arguments) -> Any:
        args, kwargs = arguments
        rest = args, {key: x for key, x in kwargs.items() if key != "training"}
        # A stand-in for a layer is made anew in each trace, on the same variables.
        which = type(op), list(map(id, getattr(op, "weights", ())))
        identity = which, list(map(describe, keras.tree.flatten(rest)))
        found.append(_Listed(identity, kwargs.get("training")))
        return keras.tree.map_structure(lambda _: Ref(next(numbers)), op.output)

    calls.visit(view, [Ref(next(numbers)) for _ in view.inputs], record)
    return found
