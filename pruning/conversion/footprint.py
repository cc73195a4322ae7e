"""The flash and the RAM that a model needs on a microcontroller."""

import importlib.util
from typing import NamedTuple

from unitprune import backend
from unitprune.backend import micro
from unitprune.conversion.settings import FOR_MICROCONTROLLERS
from unitprune.graph.groups.structure import Structure
from unitprune.inputs.examples import Chunk
from unitprune.methods.allocation import device_costs

# A file's size does not depend on its ranges, so a few examples will do.
_EXAMPLES = 8


class Footprint(NamedTuple):
    """A model's needs in bytes.

    Attributes:
        flash: The size of its .tflite file.
        ram: The smallest arena in which TensorFlow Lite Micro runs that file.
        is_estimate: Whether `ram` comes from the graph, for want of `tflite-micro`.
    """

    flash: int
    ram: int
    is_estimate: bool

    def __str__(self) -> str:
        note = f" {ESTIMATE_NOTE}" if self.is_estimate else ""
        return f"It needs {self.flash:,} bytes of flash and {self.ram:,} of RAM.{note}"


ESTIMATE_NOTE = (
    "The RAM figure is an estimate. To measure it, run in unitprune's folder: "
    "pip install '.[micro]'"
)


def require_converter() -> None:
    """Refuses before any work where no file could be made."""
    if not (backend.is_tensorflow() and importlib.util.find_spec("ai_edge_litert")):
        raise ValueError(
            "Flash and RAM are measured on a LiteRT file, which needs the TensorFlow "
            "backend and ai_edge_litert. In unitprune's folder, run: pip install "
            "'.[micro]'"
        )


def of_file(content: bytes, structure: Structure, value_bytes: int = 1) -> Footprint:
    """That of a model's file, in which an activation takes `value_bytes`."""
    if micro.is_installed():
        return Footprint(len(content), micro.smallest_arena(content), False)
    return Footprint(len(content), device_costs.safe_ram(structure, value_bytes), True)


def of_model(structure: Structure, sample: Chunk) -> Footprint:
    """That of the file of `export(int8=True, integer_io=True, batch_size=1)`."""
    require_converter()
    from unitprune.conversion import litert_files  # It needs that package.

    if structure.network.fixed_batch not in (None, 1):
        raise ValueError(
            f"Flash and RAM are for one example, but {structure.model.name!r} takes "
            f"only batches of {structure.network.fixed_batch}. Build it for any size."
        )
    file = litert_files.convert(
        structure, sample.part(0, _EXAMPLES), FOR_MICROCONTROLLERS
    )
    return of_file(file.content, structure)
