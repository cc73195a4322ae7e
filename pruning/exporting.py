"""Writes a model with Keras's and TensorFlow's exporters, and checks the result."""

import contextlib
import dataclasses
import importlib.util
import inspect
import io
import itertools
import pathlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import scipy.optimize
import tensorflow as tf

from unitprune import backend
from unitprune.backend import litert, sublayers
from unitprune.backend.tensors import as_array
from unitprune.graph.execution import tolerance
from unitprune.graph.groups import discovery
from unitprune.graph.groups.structure import Structure
from unitprune.graph.surgery import rebuild, shrink
from unitprune.inputs import sampling
from unitprune.inputs.examples import Chunk, Examples
from unitprune.inputs.signature import graph_ends, has_graph
from unitprune.methods.evaluation import evaluator, judge, sanity, timing
from unitprune.methods.evaluation.agreement import Agreement
from unitprune.methods.task.description import run_in_chunks
from unitprune.utils import checks, files

_QUANTISING_EXAMPLES = 256
_CHECKED_EXAMPLES = 32
# int8 is judged on this many more, so that a rare class is among them.
_JUDGING_EXAMPLES = 1024
_SAMPLE_BYTES = 320 * 2**20
# The root-mean-square difference allowed, as a share of that of the outputs.
_FLOAT_TOLERANCE, _HALF_TOLERANCE = 1e-3, 3e-2
_NO_MATCH = 1e30

Runner = Callable[[dict[str, np.ndarray]], Sequence[np.ndarray]]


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
        return next((change.name for change in self.judgement.changes), None)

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


def _run_litert(path: pathlib.Path) -> Runner:
    runner = litert.interpreter(path.read_bytes()).get_signature_runner()
    return lambda inputs: list(runner(**inputs).values())


def _run_onnx(path: pathlib.Path) -> Runner:
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return lambda inputs: session.run(None, inputs)


def _run_saved_model(path: pathlib.Path) -> Runner:
    loaded = tf.saved_model.load(path)
    return lambda inputs: [
        x.numpy() for x in loaded.signatures["serving_default"](**inputs).values()
    ]


class _Format(NamedTuple):
    keras_name: str
    suffix: str
    packages: tuple[str, ...]
    load: Callable[[pathlib.Path], Runner]


FORMATS = {
    "litert": _Format("litert", ".tflite", ("ai_edge_litert",), _run_litert),
    "onnx": _Format("onnx", ".onnx", ("tf2onnx", "onnxruntime"), _run_onnx),
    "saved_model": _Format("tf_saved_model", "", (), _run_saved_model),
}


def choose_format(path: pathlib.Path, name: str | None, int8: bool) -> str:
    """The format for a path, checked. Without a name, the suffix tells."""
    by_suffix = {each.suffix: key for key, each in FORMATS.items()}
    name = name or by_suffix.get(path.suffix.lower())
    if name is None:
        raise ValueError(
            f"Cannot tell the format of {path}. End it in .tflite or .onnx, give a "
            "folder for a SavedModel, or name the format."
        )
    if name not in FORMATS:
        raise ValueError(checks.unknown("format", name, FORMATS))
    if int8 and name != "litert":
        raise ValueError(f"int8 is for LiteRT (.tflite) only, not for {name}.")
    if missing := [
        p for p in FORMATS[name].packages if not importlib.util.find_spec(p)
    ]:
        raise ValueError(
            f"The format {name} needs {' and '.join(missing)}. In unitprune's folder, "
            "run: pip install '.[export]'"
        )
    return name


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
    kind = FORMATS[choose_format(path, format, int8)]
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
    written = structure if has_graph(model) else shrink.copy(structure)
    with files.writing(path), tempfile.TemporaryDirectory(dir=path.parent) as folder:
        scratch = pathlib.Path(folder, f"model{kind.suffix}")
        names = _write(_at_inference(written), scratch, kind, calibrating, int8)
        probe = held_out.part(0, _CHECKED_EXAMPLES)
        run, difference = _in_order(kind.load(scratch), names, structure, probe)
        if not int8:
            _require_equal(structure, difference)
        judgement = judge_of(structure.network, run)
        if int8:
            others = filter(None, (Examples(model, calibrating), validation))
            more = (x for each in others for x in judge_of.agreements(each, run))
            _require_undamaged(itertools.chain(judgement.agreements, more))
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
        most = _QUANTISING_EXAMPLES + _JUDGING_EXAMPLES
        return (
            int(np.clip(fitting, _CHECKED_EXAMPLES, most))
            if int8
            else _CHECKED_EXAMPLES
        )

    sample = sampling.draw(model, data, size_for, 8)
    sanity.require_finite(sample)
    return sample


def _split(sample: Chunk) -> tuple[Chunk, Chunk]:
    """The examples that calibrate int8, and those that judge it: a quarter or more."""
    sampling.require_enough(sample.size)
    count = min(_QUANTISING_EXAMPLES, 3 * sample.size // 4)
    return sample.part(0, count), sample.part(count, None)


def _require_equal(structure: Structure, difference: float) -> None:
    half = any("16" in x.dtype for x in structure.network.specs if x is not None)
    limit = _HALF_TOLERANCE if half else _FLOAT_TOLERANCE
    if not difference <= limit:
        raise ValueError(
            f"The exported model's outputs differ from Keras's by {difference:.2g} "
            f"of their size, and {limit:g} is the limit, so nothing was written. "
            "Try another format."
        )


def _require_undamaged(agreements: Iterable[Agreement]) -> None:
    for agreement in agreements:
        if agreement.is_damaged:
            raise ValueError(
                f"In int8 the model loses too much, so nothing was written: "
                f"{agreement}. All inputs share 8 bits, so scale features of very "
                "different sizes before the model and not inside it. Or export as "
                "float."
            )


def _write(
    model: keras.Model, path: pathlib.Path, kind: _Format, sample: Chunk, int8: bool
) -> list[str]:
    """Runs the exporter, and returns the names of the inputs."""
    declared = graph_ends(model)[0]
    specs = [
        tf.TensorSpec(
            (x.shape[0], *values.shape[1:]) if kind.suffix == ".tflite" else x.shape,
            x.dtype,
            x.name,
        )
        for x, values in zip(keras.tree.flatten(declared), sample.inputs, strict=True)
    ]
    names = [spec.name for spec in specs]
    signature = [keras.tree.pack_sequence_as(declared, specs)]
    # The ONNX exporter needs a model that has been called.
    model(
        keras.tree.pack_sequence_as(
            declared, sample.part(0, specs[0].shape[0] or 1).inputs
        )
    )

    def representative() -> Iterator[dict[str, np.ndarray]]:
        for index in range(sample.size):
            yield dict(zip(names, sample.part(index, index + 1).inputs, strict=True))

    with (
        contextlib.redirect_stdout(io.StringIO()),
        tempfile.TemporaryDirectory() as folder,
    ):
        if kind.keras_name != "litert":
            model.export(
                str(path), kind.keras_name, verbose=False, input_signature=signature
            )
            return names
        model.export(folder, verbose=False, input_signature=signature)
        content = litert.convert(
            folder, ["serving_default"], representative if int8 else None
        )
        path.write_bytes(content)
    return names


def _at_inference(structure: Structure) -> keras.Model:
    """A model that runs in inference mode even if it is not told to.

    The exporters pass no `training`, and Keras's random layers then augment.
    Keras 3.15 also stores their `training=True` in the graph, which 3.16 then obeys.
    """
    model = structure.model
    if any(node.arguments[1].get("training") for node in structure.network.nodes):
        model = rebuild.rebuild(structure, at_inference=True).model
    calls = (
        inspect.signature(layer.call).parameters for _, layer in sublayers.walk(model)
    )
    if not any(
        "training" in each and each["training"].default is True for each in calls
    ):
        return model
    inputs = keras.tree.map_structure(
        lambda x: keras.Input(batch_shape=x.shape, dtype=x.dtype, name=x.name),
        graph_ends(model)[0],
    )
    return keras.Model(
        inputs, model(inputs, training=False), name=f"{model.name}_export"
    )


def _in_order(
    loaded: Runner, names: Sequence[str], structure: Structure, probe: Chunk
) -> tuple[evaluator.Runner, float]:
    """Runs a file with Keras's order of outputs, for formats order them as they like.

    Returns:
        That function, and its worst output's relative difference on the probe.
    """
    network = structure.network

    def run(inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return loaded(dict(zip(names, inputs, strict=True)))

    def difference_of(in_keras: np.ndarray, in_file: np.ndarray) -> float:
        if in_keras.shape != in_file.shape:
            return _NO_MATCH
        if in_keras.dtype.kind in "OSU":
            return float(np.mean(in_keras != in_file))
        in_keras, in_file = as_array(in_keras), as_array(in_file)
        found = np.linalg.norm(in_keras - in_file) / (np.linalg.norm(in_keras) + 1e-30)
        return float(np.fmin(found, _NO_MATCH))

    expected, actual = run_in_chunks(network, probe, network.outputs), run(probe.inputs)
    differences = np.array(
        [
            [difference_of(in_keras, in_file) for in_file in actual]
            for in_keras in expected
        ]
    )
    # Pairs the outputs by their values (the Hungarian algorithm).
    rows, positions = scipy.optimize.linear_sum_assignment(differences)
    difference = float(differences[rows, positions].max())
    if difference == _NO_MATCH or len(positions) < len(expected):
        raise ValueError(
            "The exported model's outputs are not finite, or have other shapes than "
            "Keras's, so nothing was written. Try another format, or float."
        )

    def in_order(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = run(inputs)
        return [values[position] for position in positions]

    return in_order, difference
