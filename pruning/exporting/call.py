"""`export()`: writes a model to a file, and checks what the file computes."""

import dataclasses
import itertools
import pathlib
import tempfile
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from unitprune import backend
from unitprune.conversion import footprint, sensitive_layers
from unitprune.conversion.footprint import Footprint
from unitprune.conversion.input_norms import Normalization
from unitprune.conversion.settings import Settings
from unitprune.exporting import c_array as c_source
from unitprune.exporting import comparison, formats
from unitprune.graph.execution import tolerance
from unitprune.graph.groups import discovery
from unitprune.graph.groups.structure import Structure
from unitprune.inputs import sampling
from unitprune.inputs.examples import Chunk, Examples
from unitprune.methods.evaluation import judge, sanity, timing
from unitprune.utils import checks, files

_QUANTISING_EXAMPLES = 256
_CHECKED_EXAMPLES = 32
# int8 is judged on this many more, so that a rare class is among them.
_JUDGING_EXAMPLES = 1024
_SAMPLE_BYTES = 320 * 2**20


@dataclasses.dataclass(frozen=True)
class Export:
    """An exported model.

    Attributes:
        path: Where it is.
        size: In bytes.
        difference: From Keras's outputs, relative to their size.
        latency_ms: The file's median time for one example.
        judgement: The file's agreement with the Keras model, and its metrics.
        batch_size: The only one that the file takes, or None.
        normalization: With `integer_io`, the `mean` and `std` of each input whose
            `Normalization` is left out. Feed `(x - mean) / std`, quantised.
        footprint: Its `flash` and `ram` in bytes, if `memory` or `c_array` asked.
        operators: Those that a LiteRT file needs.
    """

    path: pathlib.Path
    size: int
    difference: float
    latency_ms: float
    judgement: judge.Judgement
    batch_size: int | None
    normalization: Mapping[str, Normalization]
    footprint: Footprint | None
    operators: tuple[str, ...]

    @property
    def examples(self) -> int:
        """How many examples the file was judged on."""
        return self.judgement.held_out

    @property
    def metric_name(self) -> str | None:
        """The first output's metric, if there was validation data."""
        return self.judgement.metric_name

    @property
    def metrics(self) -> tuple[float, float] | None:
        """Its value for the file, and for the Keras model."""
        return next(((x.after, x.before) for x in self.judgement.changes), None)

    def __str__(self) -> str:
        judgement = self.judgement
        return "\n".join(
            [
                f"Wrote {self.path} ({self.size:,} bytes). Its outputs differ from "
                f"Keras's by {self.difference:.2g} of their size. One example takes "
                f"{self.latency_ms:.3g} ms.",
                *self._needs(),
                *(f"On {self.examples:,} examples, {x}." for x in judgement.agreements),
                *(
                    f"Its {x.name} is {x.after:.4g}, and Keras's {x.before:.4g}, for "
                    f"{x.output!r} on {judgement.validated:,} validation examples."
                    for x in judgement.changes
                ),
            ]
        )

    def _needs(self) -> list[str]:
        """Sentences on what the file asks of its caller."""
        found = [f"It takes batches of {self.batch_size}."] if self.batch_size else []
        if self.footprint:
            found.append(f"{self.footprint} Operators: {', '.join(self.operators)}.")
        return found + [
            f"Before quantising {name!r}, subtract {norm.mean.ravel().tolist()} and "
            f"divide by {norm.std.ravel().tolist()}."
            for name, norm in self.normalization.items()
        ]


@backend.library_call()
def export(
    model: keras.Model,
    path: files.PathLike,
    format: str | None = None,
    data: Any = None,
    int8: bool = False,
    overwrite: bool = False,
    validation_data: Any = None,
    metric: Any = None,
    outputs: Any = None,
    check_scaling: bool = True,
    *,
    integer_io: bool = False,
    activation_bits: int = 8,
    batch_size: int | None = None,
    memory: bool = False,
    c_array: files.PathLike | None = None,
) -> Export:
    """Exports a model. The file appears only if it computes what the model does.

    Args:
        model: A built model.
        path: A .tflite file, an .onnx file, or a folder for a SavedModel.
        format: "litert", "onnx" or "saved_model", if the path does not tell.
        data: Examples to check on. int8 needs them, and so do open input sizes.
        int8: Whether LiteRT computes in 8 bits.
        overwrite: Whether an earlier export may be replaced.
        validation_data: Labelled examples on which to measure the file itself.
        metric: As for `prune`.
        outputs: As for `prune`.
        check_scaling: As for `prune`. It applies to int8, which the data calibrates.
        integer_io: Whether an int8 file's inputs and outputs are integers too, as on
            a microcontroller. An input's `Normalization` is then left to the caller.
        activation_bits: 16 gives an int8 file wider activations, where 8 bits fail.
        batch_size: The only one that the file is to take.
        memory: Whether to measure a LiteRT file's flash and RAM.
        c_array: A .c, .cc or .h file to write too: the LiteRT file as an array, with
            its operators and the size of its arena.
    """
    path = pathlib.Path(path)
    settings = Settings(int8, integer_io, activation_bits, batch_size)
    kind = formats.FORMATS[formats.choose_format(path, format, int8)]
    if int8 and data is None:
        raise ValueError("int8 needs `data` (--data) to find the activations' ranges.")
    source = _checked_paths(path, kind, overwrite, memory, c_array)
    validation = judge.open_validation(model, validation_data)
    sample = None if data is None else _sample(model, data, int8)
    structure, _ = discovery.open_model(model, sample)
    settings = _with_own_batch_size(settings, structure)
    sample = sample or Chunk(tolerance.random_probe(structure.network), None)
    calibrating, held_out = _split(sample) if int8 else (sample, sample)
    task = judge.checked_task(
        structure, Examples(model, sample), validation, outputs, check_scaling and int8
    )
    judge_of = judge.Judge(task, held_out, validation, metric)
    with files.writing(path), tempfile.TemporaryDirectory(dir=path.parent) as folder:
        scratch = pathlib.Path(folder, f"model{kind.suffix}")
        written = kind.write(structure, scratch, calibrating, settings)
        run = comparison.runner(written, structure)
        probe = held_out.part(0, _CHECKED_EXAMPLES)
        difference = comparison.difference(run, structure, probe)
        if not int8:
            comparison.require_equal(structure, difference)
        judgement = judge_of(structure.network, run)
        if int8:
            others = filter(None, (Examples(model, calibrating), validation))
            more = (x for each in others for x in judge_of.agreements(each, run))
            comparison.require_undamaged(
                itertools.chain(judgement.agreements, more),
                activation_bits,
                lambda: sensitive_layers.worst(structure, task, calibrating),
            )
        if data is None:  # Random inputs show a wrong file, but no useful agreement.
            judgement = dataclasses.replace(judgement, agreements=())
        one = probe.part(0, structure.network.batch_size).inputs
        seconds = float(np.median(timing.take_turns([lambda: run(one)], 5, 0.5)))
        parts = (scratch, *scratch.rglob("*"))
        size = sum(part.stat().st_size for part in parts if part.is_file())
        needs, operators = None, tuple[str, ...]()
        if kind.suffix == ".tflite":
            from unitprune.conversion import flatbuffer  # It needs LiteRT's package.

            content = scratch.read_bytes()
            operators = tuple(flatbuffer.Model(content).operators())
            if memory or source:
                value_bytes = (activation_bits // 8 if int8 else 4) * (batch_size or 1)
                needs = footprint.of_file(content, structure, value_bytes)
            if source and needs:
                parts_of = content, operators, needs, written.normalization
                files.write(source, c_source.source(source.stem, *parts_of))
        files.place(scratch, path)
    figures = size, difference, 1000 * seconds, judgement
    return Export(
        path, *figures, written.batch_size, written.normalization, needs, operators
    )


@backend.library_call()
def memory_needs(model: keras.Model, data: Any = None) -> Footprint:
    """The flash and RAM that a model needs on a microcontroller, in bytes.

    They are for the file of `export(int8=True, integer_io=True, batch_size=1)`.

    Args:
        model: A built model.
        data: Examples, needed only where the model leaves its input size open.
    """
    structure, examples = discovery.open_model(model, data)
    sample = Chunk(tolerance.probe(structure.network, examples), None)
    return footprint.of_model(structure, sample)


def _checked_paths(
    path: pathlib.Path,
    kind: formats.Format,
    overwrite: bool,
    memory: bool,
    c_array: files.PathLike | None,
) -> pathlib.Path | None:
    """Refuses what may not be written. Returns the C file's path, if there is one."""
    files.require_free(path, overwrite, None if kind.suffix else files.SAVED_MODEL)
    if (memory or c_array is not None) and kind.suffix != ".tflite":
        raise ValueError("`memory` and `c_array` are for LiteRT (.tflite) only.")
    if c_array is None:
        return None
    checks.paths(c_array=c_array)
    source = pathlib.Path(c_array)
    if source.suffix.lower() not in c_source.SUFFIXES:
        raise ValueError(
            f"`c_array` must end in {' or '.join(c_source.SUFFIXES)}, got {source}."
        )
    files.require_apart({"the model's path": path, "`c_array`": source}, [])
    files.require_free(source, overwrite)
    return source


def _with_own_batch_size(settings: Settings, structure: Structure) -> Settings:
    fixed = structure.network.fixed_batch
    if fixed and settings.batch_size not in (None, fixed):
        raise ValueError(
            f"Model {structure.model.name!r} takes only batches of {fixed}, so it "
            f"cannot be exported at `batch_size={settings.batch_size}`. Leave that out."
        )
    return dataclasses.replace(settings, batch_size=settings.batch_size or fixed)


def _sample(model: keras.Model, data: Any, int8: bool) -> Chunk:
    def size_for(first: Chunk) -> int:
        fitting = _SAMPLE_BYTES // sum(x.nbytes for x in first.inputs)
        most = _QUANTISING_EXAMPLES + _JUDGING_EXAMPLES if int8 else _CHECKED_EXAMPLES
        return int(np.clip(fitting, _CHECKED_EXAMPLES, most))

    sample = sampling.draw(model, data, size_for, 8)
    sanity.require_finite(sample)
    return sample


def _split(sample: Chunk) -> tuple[Chunk, Chunk]:
    """The examples that calibrate int8, and those that judge it: a quarter or more."""
    sampling.require_enough(sample.size)
    count = min(_QUANTISING_EXAMPLES, 3 * sample.size // 4)
    return sample.part(0, count), sample.part(count, None)
