"""Which units stay: plain data that is saved as JSON."""

import dataclasses
import pathlib
from collections.abc import Mapping

from unitprune.utils import checks, files

_VERSION = 1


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
        after: Likewise of the pruned model.
    """

    keep: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    widths: Mapping[str, int] = dataclasses.field(default_factory=dict)
    added_biases: tuple[str, ...] = ()
    places: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    before: str | None = None
    after: str | None = None

    def __post_init__(self) -> None:
        for name, keep in self.keep.items():
            width = self.widths[name]
            valid = all(checks.is_integer(i) and 0 <= i < width for i in keep)
            if not keep or not valid or list(keep) != sorted(set(keep)):
                raise ValueError(
                    f"A plan must keep some of the units 0 to {width - 1} of "
                    f"{name!r}, in rising order, got {list(keep)}."
                )

    def then(self, later: "Plan") -> "Plan":
        """One plan for two rounds: this, and `later` on the model that this gave."""
        own = {place: name for name, place in self.places.items() if name in self.keep}
        keep, widths, places = dict(self.keep), dict(self.widths), dict(self.places)
        fits = not (self.after and later.before) or self.after == later.before
        for name, indices in later.keep.items():
            place = later.places.get(name)
            key = own.get(place, name) if place else name
            left = keep.get(key, tuple(range(later.widths[name])))
            if not fits or len(left) != later.widths[name]:
                raise ValueError(
                    "The later plan is for another model than the one that the first "
                    "plan gives. Compose plans in the order in which they were made."
                )
            keep[key] = tuple(left[index] for index in indices)
            widths.setdefault(key, later.widths[name])
        added = tuple(dict.fromkeys((*self.added_biases, *later.added_biases)))
        places = {**later.places, **places}
        before = self.before if later.before else None
        return Plan(keep, widths, added, places, before, later.after)

    def to_json(self) -> str:
        """The text of a `plan.json`."""
        groups = {
            name: {"width": self.widths[name], "keep": list(keep)}
            for name, keep in self.keep.items()
        }
        rest = {
            k: getattr(self, k) for k in ("added_biases", "places", "before", "after")
        }
        return files.to_json({"groups": groups, **rest}, _VERSION)

    @classmethod
    def from_json(cls, text: str | bytes, source: str = "The plan") -> "Plan":
        """Parses the text of a `plan.json`. Errors call it `source`."""
        content = files.from_json(text, _VERSION, ("groups", "added_biases"), source)
        try:
            groups = content["groups"].items()
            return cls(
                {name: tuple(group["keep"]) for name, group in groups},
                {name: group["width"] for name, group in groups},
                tuple(content["added_biases"]),
                {k: tuple(map(int, x)) for k, x in content.get("places", {}).items()},
                content.get("before"),
                content.get("after"),
            )
        except (AttributeError, KeyError, TypeError):
            raise ValueError(
                f"{source} is damaged: each group needs a `width` and a list `keep`."
            ) from None

    def save(self, path: files.PathLike) -> None:
        """Writes a `plan.json`."""
        files.write(path, self.to_json())

    @classmethod
    def load(cls, path: files.PathLike) -> "Plan":
        """Reads a `plan.json`."""
        return cls.from_json(pathlib.Path(path).read_bytes(), str(path))
