"""How a model is edited: plain data that is saved as JSON."""

import dataclasses
import pathlib
from collections.abc import Mapping
from typing import Any

from unitprune.utils import checks, files

_VERSION = 2
# Rounds of pruning in one file. More are refused, since they are read by recursion.
_MOST_ROUNDS = 100
_OUT_OF_ORDER = (
    "The later plan is for another model than the one that the first plan gives. "
    "Compose plans in the order in which they were made."
)


@dataclasses.dataclass(frozen=True)
class Plan:
    """The outcome of pruning, in terms of the model before it.

    Attributes:
        keep: For each group that loses units, the sorted indices that stay.
        widths: The original width of each of those groups.
        added_biases: Layers that were given a bias to hold a repair.
        places: Where each of those groups and layers is in the model. They find
            it in a fresh copy, whose layers Keras numbers anew.
        before: A digest of the model's layers and shapes. Without one, the plan
            goes by names alone.
        after: Likewise of the model after these edits.
        ranks: The layers that are split, each with its rank.
        dropped: The residual blocks that are dropped, each by its last layer.
        later: The plan of a further round, in terms of the model after these edits. It
            is kept apart only if this round splits a layer or drops a block.
    """

    keep: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    widths: Mapping[str, int] = dataclasses.field(default_factory=dict)
    added_biases: tuple[str, ...] = ()
    places: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    before: str | None = None
    after: str | None = None
    ranks: Mapping[str, int] = dataclasses.field(default_factory=dict)
    dropped: tuple[str, ...] = ()
    later: "Plan | None" = None

    def __post_init__(self) -> None:
        for name, keep in self.keep.items():
            width = self.widths[name]
            valid = all(checks.is_integer(i) and 0 <= i < width for i in keep)
            if not keep or not valid or list(keep) != sorted(set(keep)):
                raise ValueError(
                    f"A plan must keep some of the units 0 to {width - 1} of "
                    f"{name!r}, in rising order, got {list(keep)}."
                )
        for name, rank in self.ranks.items():
            checks.integers(1, **{f"the rank of {name}": rank})

    def then(self, later: "Plan") -> "Plan":
        """One plan for two rounds: this, and `later` on the model that this gave."""
        if self.later is not None:
            return dataclasses.replace(self, later=self.later.then(later))
        if self.after and later.before and self.after != later.before:
            raise ValueError(_OUT_OF_ORDER)
        if self.ranks or self.dropped:
            return dataclasses.replace(self, later=later)
        own = {place: name for name, place in self.places.items() if name in self.keep}
        keep, widths, places = dict(self.keep), dict(self.widths), dict(self.places)
        for name, indices in later.keep.items():
            place = later.places.get(name)
            key = own.get(place, name) if place else name
            left = keep.get(key, tuple(range(later.widths[name])))
            if len(left) != later.widths[name]:
                raise ValueError(_OUT_OF_ORDER)
            keep[key] = tuple(left[index] for index in indices)
            widths.setdefault(key, later.widths[name])
        added = tuple(dict.fromkeys((*self.added_biases, *later.added_biases)))
        places = {**later.places, **places}
        before = self.before if later.before else None
        return dataclasses.replace(
            later,
            keep=keep,
            widths=widths,
            added_biases=added,
            places=places,
            before=before,
        )

    def to_json(self) -> str:
        """The text of a `plan.json`."""
        return files.to_json(self._content(), _VERSION)

    def _content(self) -> dict[str, Any]:
        groups = {
            name: {"width": self.widths[name], "keep": list(keep)}
            for name, keep in self.keep.items()
        }
        fields = ("ranks", "dropped", "added_biases", "places", "before", "after")
        later = self.later and self.later._content()
        return {
            "groups": groups,
            **{x: getattr(self, x) for x in fields},
            "later": later,
        }

    @classmethod
    def from_json(cls, text: str | bytes, source: str = "The plan") -> "Plan":
        """Parses the text of a `plan.json` of any version. Errors call it `source`."""
        # Version 1 is version 2 with only widths, so it needs no conversion.
        is_first = files.from_json(text, None, (), source).get("version") == 1
        keys = ("groups", "added_biases")
        content = files.from_json(text, 1 if is_first else _VERSION, keys, source)
        try:
            return cls._from_content(content, _MOST_ROUNDS)
        except (AttributeError, KeyError, TypeError):
            raise ValueError(
                f"{source} is damaged: each group needs a `width` and a list `keep`, "
                f"`ranks` is by layer, and there are at most {_MOST_ROUNDS} rounds."
            ) from None

    @classmethod
    def _from_content(cls, content: Any, rounds_left: int) -> "Plan":
        groups, later = content["groups"].items(), content.get("later")
        if not rounds_left:
            raise TypeError("Too many rounds.")
        return cls(
            {name: tuple(group["keep"]) for name, group in groups},
            {name: group["width"] for name, group in groups},
            tuple(content["added_biases"]),
            {k: tuple(map(int, x)) for k, x in content.get("places", {}).items()},
            content.get("before"),
            content.get("after"),
            dict(content.get("ranks", {}).items()),
            tuple(content.get("dropped", ())),
            later and cls._from_content(later, rounds_left - 1),
        )

    def save(self, path: files.PathLike) -> None:
        """Writes a `plan.json`."""
        files.write(path, self.to_json())

    @classmethod
    def load(cls, path: files.PathLike) -> "Plan":
        """Reads a `plan.json`."""
        return cls.from_json(pathlib.Path(path).read_bytes(), str(path))
