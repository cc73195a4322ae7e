"""The one training loop."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from unitprune.backend import keras_internals
from unitprune.data.split import untuned
from unitprune.methods.task.description import Targets, Task
from unitprune.training import distribution, kernels, precision
from unitprune.utils import progress

# From a batch's inputs, its targets and the flat outputs to each example's loss.
Loss = Callable[[Any, Targets, Sequence[tf.Tensor]], tf.Tensor]


def supervised(task: Task) -> Loss:
    """The task's own loss, on the labels."""
    return lambda x, targets, values: task.example_losses(targets, values)


class Loop:
    """Trains a compiled model's weights with its optimizer, step by step.

    To its hooks, a run is one long epoch. After a step they get the logs `loss`,
    `lr` and `x` (the batch's first input). As under `fit`, they may wrap the model's
    `compute_loss`, and `make_train_function(force=True)` gets them a new trace.
    `mixed_precision` applies to the steps alone: hooks measure in float32.
    """

    def __init__(
        self,
        model: keras.Model,
        loss: Loss,
        hooks: Sequence[keras.callbacks.Callback],
        mixed_precision: bool = False,
    ) -> None:
        self._example_losses, self._hooks = loss, hooks
        self._hooked, self._mixed_precision = model, mixed_precision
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
        # No XLA: on a CPU it more than doubles the time of a step.
        self._update = tf.function(self._step, autograph=False, reduce_retracing=True)

    def run(self, batches: tf.data.Dataset, last_step: int, title: str | None) -> None:
        """Trains until the optimizer has made `last_step` updates in all.

        Args:
            batches: This process's `(x, y)` batches from the optimizer's next step on.
                `y` is `Targets`, or the labels of the first output.
            last_step: Where to stop.
            title: For the progress bar. None shows none.
        """
        with keras_internals.patch(self._hooked, compute_loss=self._loss):
            self._run(batches, last_step, title)

    def _run(self, batches: tf.data.Dataset, last_step: int, title: str | None) -> None:
        first_step = int(self._model.optimizer.iterations.numpy())
        iterator = iter(untuned(batches))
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
                loss, lr = figures.numpy().tolist()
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

    def _loss(self, x: Any, y: Any, y_pred: Any, **unused: Any) -> tf.Tensor:
        targets = y if isinstance(y, Targets) else Targets({0: y}, {})
        each = self._example_losses(x, targets, keras.tree.flatten(y_pred))
        loss = tf.reduce_mean(each)
        for penalty in self._model.losses:
            loss += tf.cast(tf.reduce_sum(penalty), loss.dtype)
        return loss / self._model.distribute_strategy.num_replicas_in_sync

    def _step(self, iterator: Any) -> tuple[tf.Tensor, tf.Tensor]:
        model, strategy = self._model, self._model.distribute_strategy
        x, y = next(iterator)
        lr = tf.cast(model.optimizer.learning_rate, tf.float32)
        with kernels.fastest(model, synchronised=strategy.num_replicas_in_sync > 1):
            loss = strategy.reduce(
                "sum", strategy.run(self._learn, ((x, y),)), axis=None
            )
        return tf.stack([tf.cast(loss, tf.float32), lr]), keras.tree.flatten(x)[0][:1]

    def _learn(self, batch: Any) -> tf.Tensor:
        """One replica's update. Returns its part of the loss."""
        model, optimizer = self._model, self._model.optimizer
        (x, y), weight = _own_share(batch, model.distribute_strategy)
        with tf.GradientTape() as tape:
            loss = self._hooked.compute_loss(x=x, y=y, y_pred=model(x, training=True))
            loss = tf.math.multiply_no_nan(loss, tf.cast(weight, loss.dtype))
            scaled = optimizer.scale_loss(loss)
        weights = model.trainable_weights
        optimizer.apply(tape.gradient(scaled, weights), weights)
        return loss


def _own_share(batch: Any, strategy: tf.distribute.Strategy) -> tuple[Any, Any]:
    """A replica's part of its process's batch, and that part's size over the mean."""
    if strategy.num_replicas_in_sync == 1:
        return batch, 1.0
    context, local = (
        tf.distribute.get_replica_context(),
        distribution.local_replicas(strategy),
    )
    first = context.replica_id_in_sync_group % local
    batch = tf.nest.map_structure(lambda x: x[first::local], batch)
    size = tf.cast(tf.shape(tf.nest.flatten(batch)[0])[0], tf.float32)
    return batch, size / context.all_reduce("mean", size)
