"""Times models where they will run: in compiled Keras, or in LiteRT."""

import dataclasses
import functools
import importlib.util
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from unitprune import backend
from unitprune.backend import isolation, litert
from unitprune.graph.groups.structure import Structure
from unitprune.inputs.examples import Chunk
from unitprune.utils import checks
from unitprune.utils.lazy_tensorflow import tf

RUNTIMES = ("keras", "litert", "litert_int8")
_MOST_ROUNDS = 400
_ROUNDS_BETWEEN_CHECKS = 20  # Of whether the ratio is known well enough.
Runner = Callable[[], object]


class Job(NamedTuple):
    """A function of a list of tensors, with the variables that it reads and a batch."""

    function: Callable[[Any], Any]
    variables: Sequence[keras.Variable]
    inputs: Sequence[np.ndarray]


class Ratio(NamedTuple):
    """How many times as fast a second runner is, with the standard error of that."""

    median: float
    error: float

    @classmethod
    def of(cls, times: np.ndarray) -> "Ratio":
        """From seconds [rounds, 2]."""
        ratios = times[:, 0] / times[:, 1]
        median = float(np.median(ratios))
        # For normal noise, the standard error of a median is 1.86 * MAD / sqrt(n).
        deviation = float(np.median(np.abs(ratios - median)))
        return cls(median, 1.86 * deviation / len(ratios) ** 0.5)


@dataclasses.dataclass(frozen=True)
class Runtime:
    """Where and at which batch size to measure. LiteRT runs on one thread."""

    name: str
    batch_size: int

    def __post_init__(self) -> None:
        if self.name not in RUNTIMES:
            raise ValueError(checks.unknown("runtime", self.name, RUNTIMES))
        checks.integers(1, batch_size=self.batch_size)
        if self.name != "keras" and not (
            backend.is_tensorflow() and importlib.util.find_spec("ai_edge_litert")
        ):
            raise ValueError(
                "Timing in LiteRT needs the TensorFlow backend and ai_edge_litert. In "
                "unitprune's folder, run: pip install '.[export]'"
            )

    def runner(self, structure: Structure, sample: Chunk) -> Runner:
        """Runs a model on one batch of the sample."""
        batch = sample.take(np.arange(self.batch_size) % sample.size)
        model, layout = structure.model, structure.network.root.declared

        def predict(inputs: Any) -> Any:
            if structure.network.fixed_batch:  # The trace leaves the batch size open.
                shapes = (x.shape for x in batch.inputs)
                inputs = list(map(keras.ops.reshape, inputs, shapes))
            with isolation.isolated(model.name):
                return model(
                    keras.tree.pack_sequence_as(layout, inputs), training=False
                )

        return self.runners([Job(predict, model.variables, batch.inputs)])[0]

    def runners(self, jobs: Sequence[Job]) -> list[Runner]:
        """Compiles jobs, and runs each once."""
        if self.name == "keras":
            found = list(map(_compiled, jobs))
        else:
            found = _converted(jobs, self.name == "litert_int8")
        for run in found:
            run()
        return found


def _compiled(job: Job) -> Runner:
    run = backend.compiled(job.function, job.variables)
    inputs = list(map(keras.ops.convert_to_tensor, job.inputs))
    return lambda: backend.wait(run(inputs))


def _converted(jobs: Sequence[Job], int8: bool) -> list[Runner]:
    """One conversion serves all the jobs, since each takes seconds to start."""
    module, signatures, feeds = tf.Module(), {}, {}
    module.tracked = [variable.value for job in jobs for variable in job.variables]
    for number, job in enumerate(jobs):
        feed = feeds[f"job_{number}"] = {f"x{i}": x for i, x in enumerate(job.inputs)}
        specs = [tf.TensorSpec(x.shape, x.dtype, name) for name, x in feed.items()]
        function = tf.function(lambda *xs, f=job.function: f(list(xs)), autograph=False)
        signatures[f"job_{number}"] = function.get_concrete_function(*specs)
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder, signatures)
        content = litert.convert(
            folder, list(feeds), (lambda: iter(feeds.items())) if int8 else None
        )
    interpreter = litert.interpreter(content)
    return [
        functools.partial(interpreter.get_signature_runner(k), **x)
        for k, x in feeds.items()
    ]


def take_turns(
    runners: Sequence[Runner],
    rounds: int,
    seconds: float,
    enough: Callable[[Ratio], bool] | None = None,
) -> np.ndarray:
    """Seconds [rounds, runners], for at least so many rounds and so long.

    The runners take turns, so that a busy machine slows them alike. Two runners stop
    sooner once their ratio is known well `enough`.
    """
    times: list[list[float]] = []
    spent = 0.0
    while len(times) < rounds or (spent < seconds and len(times) < _MOST_ROUNDS):
        times.append([])
        for run in runners:
            start = time.perf_counter()
            run()
            times[-1].append(time.perf_counter() - start)
        spent += sum(times[-1])
        due = len(times) >= rounds and len(times) % _ROUNDS_BETWEEN_CHECKS == 0
        if due and enough and enough(Ratio.of(np.array(times))):
            break
    return np.array(times)
