"""TensorBoard summaries."""

import functools
import pathlib
from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from unitprune.training.hooks import Hook, Logs
from unitprune.utils import files

_STEPS_BETWEEN_FLUSHES = 500
# Of a scalar's tag, step and value.
_DTYPES = tf.string, tf.int64, tf.float32
_SCALAR = tf.compat.v1.SummaryMetadata(plugin_data={"plugin_name": "scalars"})


class Summaries:
    """Writes to a run's `tb` folder.

    Scalars wait for `flush`: one eager write costs as much as a tenth of a small
    model's training step.
    """

    def __init__(self, folder: pathlib.Path) -> None:
        self._writing = functools.partial(files.writing, folder, tf.errors.OpError)
        self._pending: list[tuple[str, int, float]] = []
        with self._writing():
            self._writer = tf.summary.create_file_writer(str(folder), max_queue=1000)
        self._write_all = tf.function(
            self._scalars, [tf.TensorSpec([None], x) for x in _DTYPES], autograph=False
        )

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        """Notes a value for each tag."""
        self._pending += [(tag, step, value) for tag, value in values.items()]

    def image(self, step: int, tag: str, pixels: np.ndarray) -> None:
        """Writes one image [1, height, width, channels] of values from 0 to 1."""
        with self._writing(), self._writer.as_default():
            tf.summary.image(tag, pixels.astype(np.float32), step)

    def text(self, tag: str, text: str, step: int = 0) -> None:
        """Writes plain text. TensorBoard reads Markdown, so it goes as a code block."""
        with self._writing(), self._writer.as_default():
            tf.summary.text(tag, "".join(f"    {x}\n" for x in text.splitlines()), step)

    def flush(self) -> None:
        """Puts all that was noted on the disk."""
        with self._writing():
            if self._pending:
                self._write_all(
                    *map(tf.constant, zip(*self._pending, strict=True), _DTYPES)
                )
            self._pending.clear()
            self._writer.flush()

    def close(self) -> None:
        """Flushes, and lets go of the file."""
        self.flush()
        with self._writing():
            self._writer.close()

    def _scalars(self, tags: tf.Tensor, steps: tf.Tensor, values: tf.Tensor) -> None:
        def write(index: tf.Tensor) -> list[tf.Tensor]:
            # Unlike `tf.summary.scalar`, this takes the tag as a tensor.
            tf.summary.write(tags[index], values[index], steps[index], _SCALAR)
            return [index + 1]

        with self._writer.as_default():
            tf.while_loop(
                lambda x: x < tf.size(tags), write, [0], parallel_iterations=1
            )


class Logger(Hook):
    """Writes the training summaries, and makes a report before each log step.

    Args:
        summaries: Where to write.
        interval: A log step is one that this divides.
        report: Called with the step.
        every_step: Whether `loss_train` and `lr` are written at all steps.
    """

    def __init__(
        self,
        summaries: Summaries,
        interval: int,
        report: Callable[[int], None],
        every_step: bool = False,
    ) -> None:
        super().__init__()
        self._summaries, self._interval = summaries, interval
        self._report, self._every_step = report, every_step
        self._reported = self._step = -1

    def report(self, step: int) -> None:
        """Makes the report now, unless this step has had it."""
        if self._reported != step:
            self._reported = step
            self.catch_up()
            self._report(step)
            self._summaries.flush()

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._step = self.step(batch)
        if self._step % self._interval == 0:
            self.report(self._step)
        elif self._step % _STEPS_BETWEEN_FLUSHES == 0:
            self._summaries.flush()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        logs, is_log_step = logs or {}, self._step % self._interval == 0
        if is_log_step or self._every_step:
            tags = {"loss_train": "loss", "lr": "lr"}
            values = {tag: logs[key] for tag, key in tags.items() if key in logs}
            self._summaries.scalars(self._step, values)
        if is_log_step and "x" in logs:
            x = logs["x"].numpy()
            self._summaries.image(self._step, "x", (x - x.min()) / (np.ptp(x) or 1))

    def on_train_end(self, logs: Logs = None) -> None:
        self._summaries.flush()
