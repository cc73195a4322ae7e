"""Matches labels, weights, losses and metrics to a model's outputs, as Keras does."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from unitprune.backend import keras_internals
from unitprune.graph.execution.network import Network
from unitprune.graph.execution.nodes import Ref
from unitprune.utils import checks


def output_names(network: Network) -> list[str]:
    """The outputs' keys, or else the names of their layers, in Keras's flat order."""
    paths = [path for path, _ in keras.tree.flatten_with_path(network.root.result)]
    if all(any(isinstance(key, str) for key in path) for path in paths):
        return ["/".join(map(str, path)) for path in paths]
    names = getattr(network.model, "output_names", None) or [
        network.makers[t].path.split("/")[0] if t in network.makers else "input"
        for t in network.outputs
    ]
    return [
        name if names.count(name) == 1 else f"{name}_{index}"
        for index, name in enumerate(names)
    ]


def declared_order(network: Network) -> list[int]:
    """The outputs' flat indices in the user's order. Keras sorts a dict's keys."""
    result = network.root.result
    if isinstance(result, Mapping) and all(isinstance(x, Ref) for x in result.values()):
        return [output_names(network).index(key) for key in result]
    return list(range(len(network.outputs)))


def spread(network: Network, value: Any, what: str) -> list[Any]:
    """An entry for each output, from a list, a dict or one value for all.

    An output that a dict leaves out gets None.
    """
    names = output_names(network)
    if not keras.tree.is_nested(value):
        return [value] * len(names)
    if len(names) == 1 and not isinstance(value, Mapping):
        return [value[0] if len(value) == 1 else value]
    if isinstance(value, Mapping) and set(value) <= set(names):
        return [value.get(name) for name in names]
    if isinstance(value, Mapping) and len(names) == len(value) == 1:
        return list(value.values())
    if not isinstance(value, Mapping) and len(value) == len(names):
        return list(value)
    try:
        keras.tree.assert_same_paths(value, network.root.result)
    except ValueError:
        given = checks.listing(value) if isinstance(value, Mapping) else len(value)
        raise ValueError(
            f"The model has {len(names)} output(s), named {checks.listing(names)}, but "
            f"the {what} are for {given}. Give a list with an entry for each output, "
            "or a dict by their names."
        ) from None
    return keras.tree.flatten(value)


@dataclasses.dataclass(frozen=True)
class Compiled:
    """What `compile` was given for one output."""

    loss: Any = None
    loss_weight: float = 1
    metrics: Sequence[Any] = ()
    weighted_metrics: Sequence[Any] = ()


def compiled(network: Network, loss: Any = None) -> list[Compiled]:
    """What the model was compiled with. A `loss` replaces its weighted losses."""
    given = keras_internals.compile_arguments(network.model)
    if loss is not None:
        given.update(loss=loss, loss_weights=None)
    columns = (
        spread(network, given.get(key) or None, key.replace("_", " "))
        for key in ("loss", "loss_weights", "metrics", "weighted_metrics")
    )
    return [
        Compiled(
            own, 1 if weight is None else weight, _listed(plain), _listed(weighted)
        )
        for own, weight, plain, weighted in zip(*columns, strict=True)
    ]


def _listed(metrics: Any) -> list[Any]:
    return [each for each in keras.tree.flatten(metrics) if each is not None]
