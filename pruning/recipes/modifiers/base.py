"""The base of all modifiers: checked fields, the YAML form, and the schedule."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Self

import pydantic

from unitprune.recipes.format import document, reading
from unitprune.recipes.format.document import LocatedDict, RecipeError
from unitprune.recipes.runtime import selectors
from unitprune.recipes.runtime.action import Action, Context
from unitprune.recipes.runtime.schedules import Timing
from unitprune.utils import checks
from unitprune.utils.names import listed


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _selectors(value: Any) -> Any:
    for entry in listed(value):
        selectors.compiled(entry)
    return value


Number = Annotated[float, pydantic.BeforeValidator(_no_bool)]
Epoch = Annotated[Number, pydantic.Field(ge=-1, le=1e9)]
Positive = Annotated[Number, pydantic.Field(gt=0)]
Share = Annotated[Number, pydantic.Field(ge=0, le=1)]
Params = Annotated[str | list[str], pydantic.AfterValidator(_selectors)]
LowerCase = pydantic.BeforeValidator(lambda x: x.lower() if isinstance(x, str) else x)

_CLASSES: dict[str, type["Modifier"]] = {}
_OLD_TAGS = {"legacygmpruningmodifier": "gmpruningmodifier"}


class Modifier(pydantic.BaseModel):
    """One entry of a recipe. Its fields are checked, and cannot change."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    # Whether it acts once, and ignores its end.
    acts_once: ClassVar[bool] = False

    start_epoch: Epoch = -1.0
    end_epoch: Epoch = -1.0
    _origin: LocatedDict | None = None

    def __init__(self, /, **fields: Any) -> None:
        fields.pop("log_types", None)
        if self.acts_once:
            fields.pop("end_epoch", None)
        super().__init__(**fields)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not cls.__name__.startswith("_"):
            _CLASSES[cls.__name__.lower()] = cls

    @pydantic.model_validator(mode="after")
    def _check_epochs(self) -> Self:
        if 0 <= self.end_epoch < self.start_epoch:
            raise ValueError(
                f"`end_epoch` ({self.end_epoch:g}) is before `start_epoch` "
                f"({self.start_epoch:g}). -1 means no end"
            )
        return self

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and str(other) == str(self)

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        fields = self.model_dump(exclude_none=True)
        # A map of sparsities keeps its order, since the first match wins.
        body = document.dump(dict(sorted(fields.items())))
        lines = (f"    {line}" for line in body.splitlines())
        return "\n".join([f"!{type(self).__name__}", *lines])

    @staticmethod
    def load_obj(text: str) -> "Modifier":
        """Builds the one modifier in YAML text, of the class that its tag names."""
        found = [each for stage in reading.read(text).values() for each in stage]
        if len(found) > 1:
            raise RecipeError(
                f"Expected one modifier, got {len(found)}. Use "
                "`ScheduledModifierManager.from_yaml`."
            )
        return build(found[0])

    @property
    def start(self) -> float:
        """The first epoch, with -1 as 0."""
        return max(self.start_epoch, 0)

    @property
    def order(self) -> tuple[bool, float, float]:
        """Modifiers that are due together update by end, with -1 last, then start."""
        return self.end_epoch < 0, self.end_epoch, self.start_epoch

    def changed(self, **fields: Any) -> Self:
        """A copy with other values for some fields."""
        copy = type(self)(**{**self.model_dump(), **fields})
        copy._origin = self._origin
        return copy

    def shifted(self, epochs: float) -> Self:
        """A copy that acts so many epochs later."""
        return self.changed(**self._shifted_fields(epochs))

    def closed(self, epoch: float) -> Self:
        """A copy whose end, if it is open, is at this epoch."""
        return self.changed(end_epoch=epoch) if self.end_epoch < 0 else self

    def _shifted_fields(self, epochs: float) -> dict[str, Any]:
        end = -1 if self.end_epoch < 0 else self.end_epoch + epochs
        return {"start_epoch": self.start + epochs, "end_epoch": end}

    def bind(self, context: Context) -> Action | None:
        """What this modifier does to one model. No weight changes yet."""
        return None

    def title(self, field: str | None = None) -> str:
        """Its class, after its place in the recipe if it has one."""
        place = "" if self._origin is None else f"{self._origin.place(field)}: "
        return f"{place}{type(self).__name__}"

    @contextlib.contextmanager
    def locating_errors(self, field: str | None = None) -> Iterator[None]:
        """Puts the place in the recipe before the message of an error."""
        try:
            yield
        except RecipeError:
            raise
        except ValueError as error:
            raise RecipeError(f"{self.title(field)}: {error}") from None

    def _timing(self, context: Context, every: float | None) -> Timing:
        steps = context.steps_per_epoch or 1
        return Timing.in_epochs(self.start_epoch, every, self.end_epoch, steps)


def build(fields: LocatedDict) -> Modifier:
    """The modifier that a tagged mapping describes."""
    name = str(fields.tag).lower()
    kind = _CLASSES.get(_OLD_TAGS.get(name, name))
    if kind is None:
        known = (each.__name__ for each in _CLASSES.values())
        raise RecipeError(
            f"{fields.place()}: !{fields.tag} is not supported, so remove it or use "
            f"one of: {checks.listing(sorted(known))}."
        )
    try:
        modifier = kind(**{str(key): value for key, value in fields.items()})
    except pydantic.ValidationError as error:
        # A misspelt field is the cause of the missing one.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        field = first["loc"][0] if first["loc"] else None
        raise RecipeError(
            f"{fields.place(field)}: {kind.__name__}: {_problem(kind, field, first)}"
        ) from None
    modifier._origin = fields
    return modifier


def _problem(kind: type[Modifier], field: Any, error: Any) -> str:
    if error["type"] == "extra_forbidden":
        return checks.unknown("field", field, kind.model_fields)
    if error["type"] == "missing":
        return f"the field `{field}` is required."
    message = error["msg"].removeprefix("Value error, ").rstrip(".")
    if field is None:
        return f"{message}."
    return f"`{field}` cannot be {error['input']!r:.80}: {message}."
