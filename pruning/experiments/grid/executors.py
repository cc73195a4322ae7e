"""Runs jobs in this process, or on the workers of a `concurrent.futures.Executor`."""

import concurrent.futures
import contextlib
import logging
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import gin

from unitprune.experiments.grid import worker
from unitprune.utils import checks

Job = TypeVar("Job")
Executor = concurrent.futures.Executor

# Jobs that were lost are submitted again, until this many rounds in a row finish none.
_FRUITLESS_ROUNDS = 2

_log = logging.getLogger(__name__)


@gin.register
def process_pool(workers: int = 2) -> Executor:
    """Worker processes on this machine."""
    checks.integers(1, workers=workers)
    # A fork would inherit TensorFlow without its threads.
    context = multiprocessing.get_context("spawn")
    return concurrent.futures.ProcessPoolExecutor(workers, context)


@gin.register
def dask_executor(address: str | None = None, workers: int = 2) -> Any:
    """The workers of a Dask scheduler, or without an `address` new local ones."""
    checks.integers(1, workers=workers)
    try:
        import distributed
    except ImportError:
        raise ValueError(
            "`dask_executor` needs Dask. In unitprune's folder, run: pip install "
            "'.[dask]'"
        ) from None
    local = {
        "n_workers": workers,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
        "memory_limit": 0,
    }

    @contextlib.contextmanager
    def connected() -> Iterator[Executor]:
        with distributed.Client(address, **({} if address else local)) as client:
            yield client.get_executor(pure=False)

    return connected()


def require_executor(executor: Any) -> None:
    """Refuses what is neither an executor nor a way to make one."""
    kinds = Executor | contextlib.AbstractContextManager
    if not (executor is None or isinstance(executor, kinds) or callable(executor)):
        raise ValueError(
            "`executor` must be a `concurrent.futures.Executor`, or a function that "
            f"makes one, such as @process_pool or @dask_executor. Got {executor!r}."
        )


def results(
    function: Callable[[Job], Any], jobs: Sequence[Job], executor: Any
) -> Iterator[tuple[Job, Any]]:
    """Each job with its result, as it ends.

    On an executor, a job that fails stops no other, and its error is raised last.

    Args:
        function: A worker unpickles it once, so it may keep a cache.
        jobs: The arguments.
        executor: None, an executor, or a function that makes one. With a function,
            a pool that has broken is replaced.
    """
    if executor is None:
        yield from ((job, function(job)) for job in jobs)
        return
    left, fruitless, refusals = list(jobs), 0, list[BaseException]()
    parcel = worker.Parcel.of(function) if jobs else None
    while left:
        lost: dict[Job, BaseException] = {}
        for job, future in _one_round(parcel, left, executor):
            error = _error_of(future)
            if error is None:
                yield job, future.result()
            elif isinstance(error, ValueError):
                refusals.append(error)
            else:
                lost[job] = error
        fruitless = fruitless + 1 if len(lost) == len(left) else 0
        if lost and (fruitless == _FRUITLESS_ROUNDS or _is_single_use(executor)):
            error = next(iter(lost.values()))
            raise OSError(
                f"{len(lost)} cell(s) were lost: {error!r}. All others are saved. Run "
                "the same command again to go on."
            ) from error
        if left := list(lost):
            _log.warning("%d cell(s) were lost, and are submitted again.", len(left))
    if refusals:
        raise refusals[0]


def _is_single_use(executor: Any) -> bool:
    return isinstance(executor, contextlib.AbstractContextManager) and not isinstance(
        executor, Executor
    )


def _error_of(future: concurrent.futures.Future[Any]) -> BaseException | None:
    return (
        concurrent.futures.CancelledError()
        if future.cancelled()
        else future.exception()
    )


def _one_round(
    parcel: Any, jobs: Sequence[Job], executor: Any
) -> Iterator[tuple[Job, concurrent.futures.Future[Any]]]:
    with contextlib.ExitStack() as stack:
        if not isinstance(executor, Executor):  # It is ours to make, and to shut down.
            made = executor if _is_single_use(executor) else executor()
            executor = stack.enter_context(made)
        futures = {}
        for job in jobs:
            try:
                future = executor.submit(worker.run, parcel, job)
            except concurrent.futures.BrokenExecutor as error:
                future = concurrent.futures.Future()
                future.set_exception(error)
            futures[future] = job
            stack.callback(future.cancel)
        for future in concurrent.futures.as_completed(futures):
            yield futures[future], future
