"""`tf.distribute` strategies by name."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from typing import Any, TypeAlias

import keras
import numpy as np

from unitprune import backend
from unitprune.utils import checks
from unitprune.utils.lazy_tensorflow import tf
from unitprune.utils.workers import ALONE, Workers

Choice: TypeAlias = "str | tf.distribute.Strategy | None"
_NAMES = ("mirrored", "mirrored:N", "multi_worker")


def find_strategy(choice: Choice) -> tf.distribute.Strategy:
    """The strategy that a name stands for. It is made once, before any other tensor."""
    if choice is None or isinstance(choice, tf.distribute.Strategy):
        return choice or tf.distribute.get_strategy()
    name, _, count = str(choice).lower().partition(":")
    if name not in _NAMES or (
        count and not (name == "mirrored" and count.isdigit() and int(count))
    ):
        raise ValueError(checks.unknown("strategy", choice, _NAMES))
    try:
        return _make(name, int(count or 0))
    except RuntimeError as error:
        raise ValueError(
            f"The strategy {choice!r} must be made before TensorFlow computes "
            f"anything. Run the experiment in a process of its own. ({error})"
        ) from None


@functools.cache
def _make(name: str, cpus: int) -> tf.distribute.Strategy:
    if name == "multi_worker":
        _require_cluster()
        return tf.distribute.MultiWorkerMirroredStrategy()
    if not cpus:
        return tf.distribute.MirroredStrategy()
    logical = [tf.config.LogicalDeviceConfiguration()] * cpus
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], logical
    )
    return tf.distribute.MirroredStrategy([f"CPU:{index}" for index in range(cpus)])


def _require_cluster() -> None:
    with contextlib.suppress(IndexError, KeyError, TypeError, ValueError):
        config: Any = json.loads(os.environ["TF_CONFIG"])
        if config["cluster"][config["task"]["type"]][config["task"]["index"]]:
            return
    raise ValueError(
        "The strategy 'multi_worker' needs the variable TF_CONFIG, such as "
        '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", '
        '"index": 0}}, with each machine\'s own index.'
    )


def local_replicas(strategy: tf.distribute.Strategy) -> int:
    """The number of replicas in this process."""
    return (
        len(strategy.extended.worker_devices)
        if strategy.num_replicas_in_sync > 1
        else 1
    )


def replicas(model: keras.Model) -> int:
    """The number of replicas that train a model together, in all processes."""
    if not backend.is_tensorflow():
        return 1
    return model.distribute_strategy.num_replicas_in_sync


def own_share(batch: Any, strategy: tf.distribute.Strategy) -> tuple[Any, tf.Tensor]:
    """A replica's share of its process's batch, and that one's size over the mean."""
    context, local = tf.distribute.get_replica_context(), local_replicas(strategy)
    first = context.replica_id_in_sync_group % local
    batch = tf.nest.map_structure(lambda x: x[first::local], batch)
    size = tf.cast(tf.shape(tf.nest.flatten(batch)[0])[0], tf.float32)
    return batch, size / context.all_reduce("mean", size)


def workers_of(choice: Choice) -> Workers:
    """The processes of a strategy, or of the one that a name stands for."""
    return _workers(find_strategy(choice))


@functools.cache
def _workers(strategy: tf.distribute.Strategy) -> Workers:
    local = local_replicas(strategy)
    if (size := strategy.num_replicas_in_sync // local) == 1:
        return ALONE
    numbers = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(context.replica_id_in_sync_group)
    )

    def total(values: np.ndarray) -> np.ndarray:
        mine = np.asarray(values, np.float64)
        shares = strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(
                mine * (context.replica_id_in_sync_group % local == 0)
            )
        )
        return strategy.reduce("sum", shares, axis=None).numpy()

    return Workers(
        int(strategy.experimental_local_results(numbers)[0]) // local, size, total
    )
