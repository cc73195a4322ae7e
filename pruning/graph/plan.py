"""Which units stay: plain data that is saved as JSON."""

import dataclasses
import pathlib
from collections.abc import Mapping

from unitprune import checks, files

_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Plan:
    """The outcome of pruning, in terms of the model before it.

    Attributes:
        keep: For each group that loses units, the sorted indices that stay.
        widths: The original width of each of those groups.
        added_biases: Layers that were given a bias to hold a repair.
    """

    keep: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    widths: Mapping[str, int] = dataclasses.field(default_factory=dict)
    added_biases: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, keep in self.keep.items():
            width = self.widths[name]
            valid = all(checks.is_integer(i) and 0 <= i < width for i in keep)
            if not keep or not valid or list(keep) != sorted(set(keep)):
                raise ValueError(
                    f"A plan must keep some of the units 0 to {width - 1} of "
                    f"{name!r}, in rising order, got {list(keep)}."
                )

    def to_json(self) -> str:
        """The text of a `plan.json`."""
        groups = {
            name: {"width": self.widths[name], "keep": list(keep)}
            for name, keep in self.keep.items()
        }
        content = {"groups": groups, "added_biases": list(self.added_biases)}
        return files.to_json(content, _VERSION)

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
            )
        except (AttributeError, KeyError, TypeError):
            raise ValueError(
                f"{source} is damaged: each group needs a `width` and a list `keep`."
            ) from None

    @classmethod
    def load(cls, path: files.PathLike) -> "Plan":
        """Reads a `plan.json`."""
        return cls.from_json(pathlib.Path(path).read_bytes(), str(path))
