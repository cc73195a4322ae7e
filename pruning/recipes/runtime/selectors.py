"""A model's parameters, and the names by which a recipe selects them."""

import collections
import dataclasses
import math
import re
import time
from collections.abc import Sequence

import keras
import regex

from unitprune.backend import sublayers
from unitprune.utils import checks
from unitprune.utils.names import Names, listed

ALL, ALL_PRUNABLE = "__ALL__", "__ALL_PRUNABLE__"
_REGEX = "re:"
_KERNELS = ("kernel", "depthwise_kernel", "pointwise_kernel", "embeddings")
_TORCH_NAMES = {
    **dict.fromkeys((*_KERNELS, "recurrent_kernel", "gamma"), "weight"),
    **dict.fromkeys(("bias", "beta"), "bias"),
}
# For one regular expression, on all of a model's names together.
_MATCH_SECONDS = 2.0
# `regex` writes repeats out as it compiles, and no time limit covers that.
_MOST_REPEATS = 100_000


@dataclasses.dataclass(frozen=True, eq=False)
class Parameter:
    """A weight that is no moving statistic.

    Attributes:
        name: Its Keras path, or its whole nested path where that is ambiguous.
        variable: The weight.
        layers: The model, and each layer from there to the weight's own.
    """

    name: str
    variable: keras.Variable
    layers: tuple[keras.Layer, ...]

    @property
    def prunable(self) -> bool:
        """Whether it is a convolution's, dense layer's or embedding's kernel."""
        return (
            self.variable.name in _KERNELS
            and "float" in self.variable.dtype
            and not hasattr(self.layers[-1], "recurrent_kernel")
        )

    @property
    def path(self) -> str:
        """Its whole name with slashes: `block/conv/kernel`."""
        return "/".join([*(x.name for x in self.layers[1:]), self.variable.name])

    def dotted(self, depth: int | None = None) -> list[str]:
        """Its whole names with dots, through `depth` layers: `block.conv.weight`."""
        own = self.variable.name
        start = [layer.name for layer in self.layers[1:depth]]
        return [".".join([*start, end]) for end in (_TORCH_NAMES.get(own, own), own)]

    @property
    def aliases(self) -> set[str]:
        """Its whole names, and those of the stock layers that it is a part of."""
        names = {self.name, self.path, *self.dotted()}
        for depth, layer in enumerate(self.layers, start=1):
            stock = sublayers.is_stock(sublayers.stock_class(layer))
            if stock and not isinstance(layer, keras.Model):
                names.update(self.dotted(depth))
        return names


def parameters(model: keras.Model) -> list[Parameter]:
    """A model's parameters, in the order of its layers."""
    chains: dict[tuple[str, ...], tuple[keras.Layer, ...]] = {}
    found: dict[int, Parameter] = {}
    for path, layer in sublayers.walk(model):
        chains[path] = (*chains[path[:-1]], layer) if path else (layer,)
        if isinstance(layer, keras.layers.Normalization):
            continue
        for weight in sublayers.own_weights(layer):
            if not weight.name.startswith("moving_"):
                found.setdefault(
                    id(weight), Parameter(weight.path, weight, chains[path])
                )
    uses = collections.Counter(weight.path for weight in model.weights)
    uses.update(p.path for p in found.values() if p.path != p.name)
    return [
        p if uses[p.name] == 1 else dataclasses.replace(p, name=p.path)
        for p in found.values()
    ]


def is_name(entry: str) -> bool:
    """Whether a selector spells out a name, and is no keyword or expression."""
    return not entry.startswith(_REGEX) and entry.upper() not in (ALL, ALL_PRUNABLE)


def compiled(entry: str) -> regex.Pattern[str] | None:
    """A selector's regular expression, if it is one. Refuses a faulty one."""
    if not entry.startswith(_REGEX):
        return None
    text = entry.removeprefix(_REGEX)
    counts = re.findall(r"\{(\d+)", "".join(text.split()))
    repeats = math.prod(int(count) + 1 for count in counts) * 2 ** text.count(")+")
    if repeats > _MOST_REPEATS:
        raise ValueError(f"{entry!r} has too many repeats. Write `*` in their place")
    try:
        return regex.compile(text)
    except (regex.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{entry!r} is no regular expression: {error}") from None


def select(
    among: Sequence[Parameter], params: str | Sequence[str], strict: bool = True
) -> list[Parameter]:
    """The parameters that `params` means. If `strict`, each entry must match some."""
    paths = ((name, p) for p in among for name in p.aliases)
    by_name = Names("parameter", paths, separators="./")
    chosen: set[Parameter] = set()
    for entry in listed(params):
        if is_name(entry):
            matches = by_name.find(entry)
        elif pattern := compiled(entry):
            matches = _by_pattern(among, pattern)
        else:
            matches = [p for p in among if p.prunable or entry.upper() == ALL]
        if strict and not matches:
            names = [p.path for p in sorted(among, key=lambda p: not p.prunable)]
            raise ValueError(
                f"the selector {entry!r} matches nothing. "
                f"{checks.unknown('parameter', entry, names)} `<layer>.weight` and "
                "`<layer>.bias` work too. An expression must match from the start of "
                "the whole name."
            )
        chosen.update(matches)
    return [parameter for parameter in among if parameter in chosen]


def _by_pattern(
    among: Sequence[Parameter], pattern: regex.Pattern[str]
) -> list[Parameter]:
    """Matches one spelling at a time, so that another cannot undo an exclusion."""
    dotted = {p: p.dotted() for p in among}
    slashed = {p: [p.path] for p in among}
    whole = [slashed, dotted] if "/" in pattern.pattern else [dotted]
    deadline = time.monotonic() + _MATCH_SECONDS

    def matches(name: str) -> bool:
        left = max(deadline - time.monotonic(), 0.001)
        try:
            return pattern.match(name, timeout=left) is not None
        except TimeoutError:
            raise ValueError(
                f"the selector {_REGEX + pattern.pattern!r} takes too long to match "
                f"{name!r}. Write it without one repeat inside another."
            ) from None

    for names in (*whole, {p: [p.name] for p in among}):
        if found := [p for p in among if any(map(matches, names[p]))]:
            return found
    return []
