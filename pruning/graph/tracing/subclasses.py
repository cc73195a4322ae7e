"""Opens a subclassed model or a composite layer into a graph of its parts."""

import dataclasses
import inspect
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from unitprune.backend import sublayers
from unitprune.graph.execution.nodes import Arguments, Ref, fill
from unitprune.graph.tracing import calls, hub
from unitprune.utils import checks

# `call` may compute with the batch size, so it gets one that can be found again.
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

    def repaired(
        self, number: int, op: Any, arguments: Arguments
    ) -> tuple[Any, Arguments]:
        """One of its calls, freed of the batch size and the mode of the trace."""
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


def open_call(layer: keras.Layer, arguments: Arguments, declared: Any) -> Opened:
    """Traces a layer's `call`.

    Args:
        layer: The layer or model. It is left as it is.
        arguments: The call's, with a `Ref` for each tensor.
        declared: A spec for each of those tensors, in the structure that the
            graph's inputs should have.
    """
    losses: list[str] = []
    takes_training = "training" in inspect.signature(layer.call).parameters
    fixed = not takes_training or arguments[1].get("training") is not None
    view = _trace(layer, arguments, declared, None if fixed else False, losses)
    passing: set[int] = set()
    if not fixed:
        try:
            trained = _listing(_trace(layer, arguments, declared, True, losses))
        except CannotOpen:
            trained = []
        plain = _listing(view)
        if [call[0] for call in trained] != [call[0] for call in plain]:
            losses.append("does something else in training")
        # Where the two differ, only an explicit False is known to be the caller's.
        pairs = itertools.zip_longest(
            plain, [] if losses else trained, fillvalue=(0, True)
        )
        passing = {
            i for i, (a, b) in enumerate(pairs) if a[1] is False and b[1] is True
        }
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


def _trace(
    layer: keras.Layer,
    arguments: Arguments,
    declared: Any,
    training: bool | None,
    losses: list[str],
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
    # Whatever `call` stores goes to a twin, and whatever it assigns to the scope.
    twin = sublayers.twin(
        layer, add_loss=lambda loss: losses.append("calls `add_loss`")
    )
    call: Callable[..., Any] = hub.replacement(layer) or type(layer).call
    try:
        with keras.StatelessScope() as scope, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            view = keras.Model(inputs, call(twin, *args, **kwargs), name=layer.name)
    except Exception as error:  # A user's `call` can raise anything.
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:160]
        raise CannotOpen(f"has a `call` that cannot be traced ({cause})") from None
    if scope.state_mapping:
        losses.append(DRAWS)
    return view


def _listing(view: keras.Model) -> Sequence[tuple[Any, Any]]:
    """What each call of a graph is, and the `training` that it is given."""
    found, numbers = [], itertools.count()

    def describe(x: Any) -> Any:
        x = _constant(x)
        return x.tobytes() if isinstance(x, np.ndarray) else repr(x)

    def record(op: Any, arguments: Arguments) -> Any:
        args, kwargs = arguments
        rest = args, {key: x for key, x in kwargs.items() if key != "training"}
        # A stand-in for a layer is made anew in each trace, on the same variables.
        which = type(op), list(map(id, getattr(op, "weights", ())))
        found.append(
            (
                (which, list(map(describe, keras.tree.flatten(rest)))),
                kwargs.get("training"),
            )
        )
        return keras.tree.map_structure(lambda _: Ref(next(numbers)), op.output)

    calls.visit(view, [Ref(next(numbers)) for _ in view.inputs], record)
    return found
