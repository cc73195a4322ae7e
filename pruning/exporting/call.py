"""`export()`: writes a model to a file, and checks what the file computes."""

import dataclasses
import itertools
import pathlib
import tempfile
from typing import Any

import keras
import numpy as np

from unitprune import backend
from unitprune.exporting import comparison, formats, writing
from unitprune.graph.execution import tolerance
from unitprune.graph.groups import discovery
from unitprune.inputs import sampling
from unitprune.inputs.examples import Chunk, Examples
from unitprune.methods.evaluation import judge, sanity, timing
from unitprune.utils import files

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
    """

    path: pathlib.Path
    size: int
    difference: float
    latency_ms: float
    judgement: judge.Judgement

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
                *(f"On {self.examples:,} examples, {x}." for x in judgement.agreements),
                *(
                    f"Its {x.name} is {x.after:.4g}, and Keras's {x.before:.4g}, for "
                    f"{x.output!r} on {judgement.validated:,} validation examples."
                    for x in judgement.changes
                ),
            ]
        )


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
) -> Export:
    """Exports a model. The file appears only if it computes what the model does.

    Args:
        model: A built model.
        path: A .tflite file, an .onnx file, or a folder for a SavedModel.
        format: "litert", "onnx" or "saved_model", if the path does not tell.
        data: Examples to check on. int8 needs them, and so do open input sizes.
        int8: Whether LiteRT computes in 8 bits. Inputs and outputs stay float.
        overwrite: Whether an earlier export may be replaced.
        validation_data: Labelled examples on which to measure the file itself.
        metric: As for `prune`.
        outputs: As for `prune`.
        check_scaling: As for `prune`. It applies to int8, which the data calibrates.
    """
    path = pathlib.Path(path)
    kind = formats.FORMATS[formats.choose_format(path, format, int8)]
    if int8 and data is None:
        raise ValueError("int8 needs `data` (--data) to find the activations' ranges.")
    files.require_free(
        path, overwrite, marker=None if kind.suffix else "saved_model.pb"
    )
    validation = judge.open_validation(model, validation_data)
    sample = None if data is None else _sample(model, data, int8)
    structure, _ = discovery.open_model(model, sample)
    sample = sample or Chunk(tolerance.random_probe(structure.network), None)
    calibrating, held_out = _split(sample) if int8 else (sample, sample)
    examples = Examples(model, sample)
    task = judge.checked_task(
        structure, examples, validation, outputs, check_scaling and int8
    )
    judge_of = judge.Judge(task, held_out, validation, metric)
    written = writing.exportable(structure, kind)
    with files.writing(path), tempfile.TemporaryDirectory(dir=path.parent) as folder:
        scratch = pathlib.Path(folder, f"model{kind.suffix}")
        names = writing.write(written, scratch, kind, calibrating, int8)
        probe = held_out.part(0, _CHECKED_EXAMPLES)
        run, difference = comparison.in_order(
            kind.load(scratch), names, structure, probe
        )
        if not int8:
            comparison.require_equal(structure, difference)
        judgement = judge_of(structure.network, run)
        if int8:
            others = filter(None, (Examples(model, calibrating), validation))
            more = (x for each in others for x in judge_of.agreements(each, run))
            comparison.require_undamaged(itertools.chain(judgement.agreements, more))
        one = probe.part(0, structure.network.batch_size).inputs
        seconds = np.median(timing.take_turns([lambda: run(one)], 5, 0.5))
        size = sum(
            p.stat().st_size for p in (scratch, *scratch.rglob("*")) if p.is_file()
        )
        files.place(scratch, path)
    if data is None:  # Random inputs show a wrong file, but no agreement worth giving.
        judgement = dataclasses.replace(judgement, agreements=())
    return Export(path, size, difference, 1000 * float(seconds), judgement)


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
