"""The arch language: a plain network as a list of short lists."""

import collections
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gin
import keras

from unitprune.utils import checks

Arch = Sequence[Sequence[Any]]

DEFAULT_ARCH: Arch = (
    ("C", 16, 5, {}),
    ("MP", 2, 2),
    ("C", 32, 5, {}),
    ("MP", 2, 2),
    ("F",),
    ("D", 256),
    ("O", 10),
)


def _is_count(value: Any) -> bool:
    return checks.is_integer(value) and value > 0


def _is_window(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) == 2 and all(map(_is_count, value))
    return _is_count(value)


_FIELDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "units": (_is_count, "a positive integer"),
    "kernel": (_is_window, "one or two positive integers"),
    "pool": (_is_window, "one or two positive integers"),
    "stride": (_is_window, "one or two positive integers"),
    "conv_kwargs": (lambda x: isinstance(x, dict), "a dict"),
    "rate": (lambda x: isinstance(x, float) and 0 < x < 1, "a float between 0 and 1"),
}


class _Kind(NamedTuple):
    """A kind of entry. `hidden` ones are followed by an activation."""

    prefix: str
    fields: tuple[str, ...]
    make: Callable[..., keras.Layer]
    hidden: bool = False


def _conv(units: int, kernel: Any, options: dict[str, Any], name: str) -> keras.Layer:
    return keras.layers.Conv2D(units, kernel, name=name, **options)


_KINDS = {
    "C": _Kind("conv", ("units", "kernel", "conv_kwargs"), _conv, hidden=True),
    "D": _Kind("dense", ("units",), keras.layers.Dense, hidden=True),
    "O": _Kind("output", ("units",), keras.layers.Dense),
    "MP": _Kind("maxpool", ("pool", "stride"), keras.layers.MaxPooling2D),
    "DO": _Kind("dropout", ("rate",), keras.layers.Dropout),
    "F": _Kind("flatten", (), keras.layers.Flatten),
    "GA": _Kind("gap", (), keras.layers.GlobalAveragePooling2D),
}


def _check(arch: Any) -> None:
    if not isinstance(arch, list | tuple) or not arch:
        raise ValueError(f"An arch must be a non-empty list of lists, got {arch!r}.")
    for position, entry in enumerate(arch, start=1):
        where = f"Entry {position} of the arch, {entry!r},"
        if not isinstance(entry, list | tuple) or not entry:
            raise ValueError(f"{where} must be a list such as ['D', 128].")
        if not isinstance(entry[0], str) or entry[0] not in _KINDS:
            raise ValueError(
                f"{where} is wrong. {checks.unknown('kind', entry[0], _KINDS)}"
            )
        if entry[0] == "O" and position < len(arch):
            raise ValueError(f"{where} is the output layer, so it must come last.")
        fields = _KINDS[entry[0]].fields
        if len(entry) != 1 + len(fields):
            raise ValueError(
                f"{where} must be [{', '.join([repr(entry[0]), *fields])}]."
            )
        for field, value in zip(fields, entry[1:], strict=True):
            is_valid, expected = _FIELDS[field]
            if not is_valid(value):
                raise ValueError(f"{where} needs `{field}` to be {expected}.")


def with_output(arch: Arch | None, classes: int) -> Arch:
    """An arch that ends with an output layer: its own, or one for `classes`."""
    arch = DEFAULT_ARCH[:-1] if arch is None else arch
    _check(arch)
    return arch if arch[-1][0] == "O" else [*arch, ["O", classes]]


@gin.configurable
def generic_convnet(
    model_arch: Arch | None = None,
    input_shape: Sequence[int] = (32, 32, 3),
    name: str = "generic_convnet",
    activation: Any = "relu",
    use_batchnorm: bool = False,
    bn_is_affine: bool = False,
    use_dropout: bool = False,
    dropout_rate: float = 0.5,
) -> keras.Model:
    """Builds an ordinary Functional model that returns logits.

    Args:
        model_arch: The layers: `['C', units, kernel, conv_kwargs]`, `['D', units]`,
            `['O', units]`, `['MP', pool, stride]`, `['DO', rate]`, `['F']`, `['GA']`.
        input_shape: The shape of one example.
        name: The model's name.
        activation: Follows each C and D, as the layer `<name>_a`.
        use_batchnorm: Whether `<name>_bn` comes before that activation.
        bn_is_affine: Whether batch norm has a scale and an offset.
        use_dropout: Whether `<name>_dr` comes after that activation.
        dropout_rate: Its rate.
    """
    arch = DEFAULT_ARCH if model_arch is None else model_arch
    _check(arch)
    checks.booleans(
        use_batchnorm=use_batchnorm, bn_is_affine=bn_is_affine, use_dropout=use_dropout
    )
    checks.fractions(dropout_rate=dropout_rate)
    x = inputs = keras.Input(input_shape, name="image")
    counts: collections.Counter[str] = collections.Counter()
    for letter, *values in arch:
        kind = _KINDS[letter]
        counts[letter] += 1
        label = f"{kind.prefix}_{counts[letter]}"
        x = _apply(kind, values, label, x)
        if kind.hidden and use_batchnorm:
            affine = {"center": bn_is_affine, "scale": bn_is_affine}
            x = keras.layers.BatchNormalization(name=f"{label}_bn", **affine)(x)
        if kind.hidden:
            x = keras.layers.Activation(activation, name=f"{label}_a")(x)
        if kind.hidden and use_dropout:
            x = keras.layers.Dropout(dropout_rate, name=f"{label}_dr")(x)
    return keras.Model(inputs, x, name=name)


@gin.configurable("GenericConvnet")
def _deadunits_convnet(
    use_batchnorm: bool = False,
    bn_is_affine: bool = False,
    use_dropout: bool = False,
    dropout_rate: float = 0.5,
    use_masked_layers: bool = False,
    use_mean_replacer: bool = False,
    use_taylor_scorer: bool = False,
) -> None:
    """What google-research/deadunits' gin files bind in place of `generic_convnet`.

    The last three have no effect: any model can be masked, repaired and scored.
    """


def bound_arguments() -> dict[str, Any]:
    """The arguments of `generic_convnet` that gin binds, under either of its names."""
    known = inspect.signature(generic_convnet).parameters
    other = gin.get_bindings(_deadunits_convnet)
    shared = {name: value for name, value in other.items() if name in known}
    return {**shared, **gin.get_bindings(generic_convnet)}


def _apply(kind: _Kind, values: list[Any], name: str, x: Any) -> Any:
    try:
        output = kind.make(*values, name=name)(x)
        if 0 in output.shape:
            raise ValueError("Nothing would be left of the image.")
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Layer {name!r} {values} does not fit its input of shape {x.shape[1:]}. "
            f"Choose an architecture for images of this size. ({error})"
        ) from error
    return output
