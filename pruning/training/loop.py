"""The one training loop, for every backend."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras

from unitprune import backend
from unitprune.backend import keras_internals
from unitprune.backend.tensors import Tensor, to_numpy
from unitprune.methods.task.description import Targets, Task
from unitprune.training import distribution, kernels, precision
from unitprune.utils import progress
from unitprune.utils.lazy_tensorflow import tf

# From a batch's inputs, its targets and the flat outputs to each example's loss.
Loss = Callable[[Any, Targets, Sequence[Tensor]], Tensor]


def supervised(task: Task) -> Loss:
    """The task's own loss, on the labels."""
    return lambda x, targets, values: task.example_losses(targets, values)


class Loop:
    """Trains a compiled model's weights with its optimizer, step by step.

    To its hooks, a run is one long epoch. After a step they get the logs `loss`,
    `lr` and `x` (the batch's first input). As under `fit`, they may wrap the model's
    `compute_loss`, and `make_train_function(force=True)` gets them a new trace.
    `mixed_precision` applies to the steps alone: hooks measure in float32.
    `teacher` is a model that the loss runs too, if there is one.
    """

    def __init__(
        self,
        model: keras.Model,
        loss: Loss,
        hooks: Sequence[keras.callbacks.Callback],
        mixed_precision: bool = False,
        teacher: keras.Model | None = None,
    ) -> None:
        self._example_losses, self._hooks = loss, hooks
        self._hooked_model = model
        self._mixed_precision = mixed_precision
        self._teacher = teacher
        for hook in hooks:
            hook.set_model(model)
        self.use(model)

    def use(self, model: keras.Model) -> None:
        """Trains this model from the next step on. The hooks keep the one they have."""
        self._model = model
        mixed = self._mixed_precision and precision.can_help(model)
        self._precision = precision.mixed if mixed else contextlib.nullcontext
        self._trace()

    def _trace(self) -> None:
        self._traced_with = self._model.train_function
        also_read = self._teacher.variables if self._teacher else []
        self._learn = backend.training_step(self._batch_loss, self._model, also_read)
        self._update = self._step
        if backend.is_tensorflow():
            # No XLA: on a CPU it more than doubles the time of a step.
            self._update = tf.function(
                self._step, autograph=False, reduce_retracing=True
            )

    def run(self, batches: Iterable[Any], last_step: int, title: str | None) -> None:
        """Trains until the optimizer has made `last_step` updates in all.

        Args:
            batches: This process's `(x, y)` batches from the optimizer's next step on.
                `y` is `Targets`, or the labels of the first output.
            last_step: Where to stop.
            title: For the progress bar. None shows none.
        """
        with keras_internals.patch(self._hooked_model, compute_loss=self._loss):
            self._run(batches, last_step, title)

    def _run(self, batches: Iterable[Any], last_step: int, title: str | None) -> None:
        first_step = int(self._model.optimizer.iterations.numpy())
        iterator = _iterator(batches)
        for hook in self._hooks:
            hook.on_train_begin()
            hook.on_epoch_begin(0)
        with progress.Progress(
            title or "", last_step, "step", initial=first_step, disable=not title
        ) as bar:
            for batch, step in enumerate(range(first_step, last_step)):
                for hook in self._hooks:
                    hook.on_train_batch_begin(batch)
                if self._model.train_function is not self._traced_with:
                    self._trace()
                with self._precision():
                    figures, x = self._update(iterator)
                loss, lr = to_numpy(figures).tolist()
                if not math.isfinite(loss):
                    raise ValueError(
                        f"The training loss is not finite at step {step}: it is "
                        f"{loss}. Earlier checkpoints are intact. Lower `lr`, and "
                        "check the data and its scaling."
                    )
                for hook in self._hooks:
                    hook.on_train_batch_end(batch, {"loss": loss, "lr": lr, "x": x})
                bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
                bar.advance()
        for hook in self._hooks:
            hook.on_epoch_end(0)
            hook.on_train_end()

    def _loss(self, x: Any, y: Any, y_pred: Any, **unused: Any) -> Tensor:
        targets = y if isinstance(y, Targets) else Targets({0: y}, {})
        each = self._example_losses(x, targets, keras.tree.flatten(y_pred))
        loss = keras.ops.mean(each)
        for penalty in self._model.losses:
            loss = loss + keras.ops.cast(keras.ops.sum(penalty), loss.dtype)
        return loss / distribution.replicas(self._model)

    def _batch_loss(self, batch: Any) -> Tensor:
        """One replica's share of the loss."""
        model, weight = self._model, None
        if distribution.replicas(model) > 1:
            batch, weight = distribution.own_share(batch, model.distribute_strategy)
        x, y = batch
        y_pred = model(x, training=True)
        loss = self._hooked_model.compute_loss(x=x, y=y, y_pred=y_pred)
        if weight is None:
            return loss
        return tf.math.multiply_no_nan(loss, tf.cast(weight, loss.dtype))

    def _step(self, iterator: Iterator[Any]) -> tuple[Tensor, Tensor]:
        """Makes one update. Returns its loss and learning rate, and one input."""
        x, y = next(iterator)
        lr = keras.ops.cast(self._model.optimizer.learning_rate, "float32")
        learn = self._learn_on_replicas if backend.is_tensorflow() else self._learn
        loss = keras.ops.cast(learn((x, y)), "float32")
        return keras.ops.stack([loss, lr]), keras.tree.flatten(x)[0][:1]

    def _learn_on_replicas(self, batch: Any) -> Tensor:
        model, strategy = self._model, self._model.distribute_strategy
        with kernels.fastest(model, synchronised=distribution.replicas(model) > 1):
            return strategy.reduce(
                "sum", strategy.run(self._learn, (batch,)), axis=None
            )


def _iterator(batches: Iterable[Any]) -> Iterator[Any]:
    if not backend.is_tensorflow():
        return iter(batches)
    from unitprune.data.split import untuned  # It imports TensorFlow.

    return iter(untuned(batches))
