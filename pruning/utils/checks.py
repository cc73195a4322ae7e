"""Checks of arguments, each with the error message that users see."""

import difflib
import math
import numbers
import os
import re
from collections.abc import Collection, Iterable
from typing import Any

_MOST_LISTED = 30


def is_integer(value: Any) -> bool:
    """Whether `value` is a Python or NumPy integer, and not a bool."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_number(value: Any) -> bool:
    """Whether `value` is a Python or NumPy real number, and not a bool."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def integers(minimum: int, **values: Any) -> None:
    """Requires each named value to be a whole number of at least `minimum`."""
    for name, value in values.items():
        if not is_integer(value) or value < minimum:
            raise ValueError(
                f"`{name}` must be an integer of at least {minimum}, got {value!r}."
            )


def optional_integers(minimum: int, **values: Any) -> None:
    """Like `integers`, but None is allowed."""
    integers(minimum, **{k: v for k, v in values.items() if v is not None})


def non_negative(below: float = math.inf, **values: Any) -> None:
    """Requires each named value to be a number from 0 up to `below`, exclusive."""
    for name, value in values.items():
        if not is_number(value) or not 0 <= value < below:
            limit = "" if below == math.inf else f" and less than {below:g}"
            raise ValueError(
                f"`{name}` must be a number of at least 0{limit}, got {value!r}."
            )


def fractions(**values: Any) -> None:
    """Requires each named value to lie in [0, 1)."""
    non_negative(1, **values)


def shares(**values: Any) -> None:
    """Requires each named value to be a share that remains, in (0, 1]."""
    for name, value in values.items():
        if not is_number(value) or not 0 < value <= 1:
            raise ValueError(
                f"`{name}` is the share that remains, so it must be more than 0 and at "
                f"most 1, such as 0.5. Got {value!r}."
            )


def byte_count(name: str, value: Any) -> int:
    """A number of bytes, given as one or as text such as "64KB". A KB is 1,024."""
    count = value
    pattern = r"(\d[\d_]*(?:\.\d+)?|\d{1,3}(?:,\d{3})+) ?([km]?)(?:i?b)?"
    if isinstance(value, str) and (
        found := re.fullmatch(pattern, value.strip().lower())
    ):
        count = float(re.sub("[_,]", "", found[1])) * 1024 ** " km".index(
            found[2] or " "
        )
    if not is_number(count) or not 1 < count < math.inf:
        raise ValueError(
            f"`{name}` must be bytes, such as 60000 or '64KB'. Got {value!r}."
        )
    return int(count)


def booleans(**values: Any) -> None:
    """Requires each named value to be True or False."""
    for name, value in values.items():
        if value not in (True, False):
            raise ValueError(f"`{name}` must be True or False, got {value!r}.")


def paths(**values: Any) -> None:
    """Requires each named value to be a path."""
    for name, value in values.items():
        if not isinstance(value, str | os.PathLike) or not str(value):
            raise ValueError(f"`{name}` must be a path, got {value!r}.")


def lists(**values: Any) -> None:
    """Requires each named value to be a list or tuple that is not empty."""
    for name, value in values.items():
        if not isinstance(value, list | tuple) or not value:
            raise ValueError(
                f"`{name}` must be a list with at least one entry, got {value!r}."
            )


def pairs(name: str, value: Any, example: str) -> list[tuple[Any, Any]]:
    """Requires a list or tuple of at least one pair, and returns the pairs."""
    listed = value if isinstance(value, list | tuple) else ()
    if not listed or any(
        not isinstance(x, list | tuple) or len(x) != 2 for x in listed
    ):
        raise ValueError(
            f"`{name}` must be a list of pairs such as {example}, got {value!r}."
        )
    return [(first, second) for first, second in listed]


def seed(value: Any) -> None:
    """Requires a seed that NumPy, Keras and TensorFlow all accept."""
    if not is_integer(value) or not 0 <= value < 2**31:
        raise ValueError(
            f"`seed` must be an integer from 0 to 2**31 - 1, got {value!r}."
        )


def listing(names: Iterable[Any], most: int | None = _MOST_LISTED) -> str:
    """Joins names with commas, cutting a long list short."""
    words = [str(name) for name in names]
    more = len(words) - len(words[:most])
    return ", ".join(words[:most]) + (f" and {more} more" if more > 0 else "")


def choice(kind: str, name: Any, known: Collection[str]) -> None:
    """Requires a name that is among `known`."""
    if not isinstance(name, str) or name not in known:
        raise ValueError(unknown(kind, name, known))


def unknown(
    kind: str, name: Any, known: Iterable[str], most: int | None = _MOST_LISTED
) -> str:
    """The message for a name that is not among `known`, with a suggestion."""
    by_lower_case = {choice.lower(): choice for choice in known}
    close = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
    hint = f" Did you mean {by_lower_case[close[0]]!r}?" if close else ""
    choices = listing(by_lower_case.values(), most)
    return f"Unknown {kind} {name!r}.{hint} Choose from: {choices}."


def cause(error: Exception) -> str:
    """The first line of an error that says what went wrong, to quote in a message."""
    lines = re.sub(r"\x1b\[\d+m", "", str(error)).strip().splitlines()
    # Keras opens with the name of the layer, and gives the cause in bold.
    telling = (x for x in lines if x and not x.startswith("Exception encountered"))
    return next(telling, type(error).__name__)[:300]
