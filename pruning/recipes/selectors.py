"""A model's parameters, and the names by which a recipe selects them."""

import collections
import dataclasses
import re
from collections.abc import Sequence

import keras

from unitprune import checks
from unitprune.graph import parts

ALL, ALL_PRUNABLE = "__ALL__", "__ALL_PRUNABLE__"
_KERNELS = ("kernel", "depthwise_kernel", "pointwise_kernel", "embeddings")
_TORCH_NAMES = {
    **dict.fromkeys((*_KERNELS, "gamma"), "weight"),
    **dict.fromkeys(("bias", "beta"), "bias"),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Parameter:
    """A weight that is no moving statistic.

    Attributes:
        name: Its Keras path, or its whole nested path where that is ambiguous.
        aliases: Every name that it answers to.
        variable: The weight.
        prunable: Whether it is a convolution's, dense layer's or embedding's kernel.
    """

    name: str
    aliases: frozenset[str]
    variable: keras.Variable
    prunable: bool


def parameters(model: keras.Model) -> list[Parameter]:
    """A model's parameters, in the order of its layers."""
    paths = collections.Counter(weight.path for weight in model.weights)
    found: dict[int, Parameter] = {}
    for path, layer in parts.walk(model):
        if isinstance(layer, keras.layers.Normalization):
            continue
        tails = [path[start:] for start in range(len(path))] or [path]
        for weight in parts.own_weights(layer):
            if weight.name.startswith("moving_") or id(weight) in found:
                continue
            keras_names = ["/".join((*tail, weight.name)) for tail in tails]
            ends = weight.name, _TORCH_NAMES.get(weight.name, weight.name)
            dotted = [".".join((*tail, end)) for tail in tails for end in ends]
            found[id(weight)] = Parameter(
                weight.path if paths[weight.path] == 1 else keras_names[0],
                frozenset([weight.path, *keras_names, *dotted]),
                weight,
                weight.name in _KERNELS
                and "float" in weight.dtype
                and not hasattr(layer, "recurrent_kernel"),
            )
    return list(found.values())


def select(
    among: Sequence[Parameter], params: str | Sequence[str], strict: bool = True
) -> list[Parameter]:
    """The parameters that `params` means. If `strict`, each entry must match some."""
    chosen: set[Parameter] = set()
    for entry in [params] if isinstance(params, str) else params:
        matches = _matches(among, entry)
        if strict and not matches:
            names = [p.name for p in sorted(among, key=lambda p: not p.prunable)]
            raise ValueError(
                f"the selector {entry!r} matches nothing. "
                f"{checks.unknown('parameter', entry, names)} `<layer>.weight` and "
                "`<layer>.bias` work too."
            )
        chosen.update(matches)
    return [parameter for parameter in among if parameter in chosen]


def _matches(among: Sequence[Parameter], entry: str) -> list[Parameter]:
    if entry.upper() in (ALL, ALL_PRUNABLE):
        return [p for p in among if p.prunable or entry.upper() == ALL]
    if entry.startswith("re:"):
        return [p for p in among if any(re.match(entry[3:], x) for x in p.aliases)]
    # A parameter's own name means it alone.
    own = [p for p in among if p.name == entry]
    return own or [p for p in among if entry in p.aliases]
