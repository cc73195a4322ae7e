"""What kind of file a model is converted to."""

import dataclasses

from unitprune.utils import checks


@dataclasses.dataclass(frozen=True)
class Settings:
    """What kind of file to make. The fields are arguments of `export`."""

    int8: bool = False
    integer_io: bool = False
    activation_bits: int = 8
    batch_size: int | None = None

    def __post_init__(self) -> None:
        checks.booleans(int8=self.int8, integer_io=self.integer_io)
        checks.optional_integers(1, batch_size=self.batch_size)
        if self.activation_bits not in (8, 16):
            raise ValueError(
                f"`activation_bits` must be 8 or 16, got {self.activation_bits!r}."
            )
        if not self.int8 and (self.integer_io or self.activation_bits != 8):
            raise ValueError(
                "`integer_io` and `activation_bits` need `int8=True` (--int8)."
            )


# What `max_flash` and `max_ram` are measured on.
FOR_MICROCONTROLLERS = Settings(int8=True, integer_io=True, batch_size=1)
