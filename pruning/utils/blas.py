"""Keeps the threads of NumPy's and SciPy's linear algebra out of each other's way.

Each library has a pool of its own, whose threads spin for a while after a call. Among
small matrices, they take the cores from each other and from Keras's backend.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator

import threadpoolctl

_FEWEST_SHARED_COLUMNS = 1500
# The limit is the whole process's, so two callers must not undo it out of order.
_LIMITING = threading.RLock()
_controller = functools.cache(threadpoolctl.ThreadpoolController)


@contextlib.contextmanager
def threads_for(columns: int) -> Iterator[None]:
    """Within it, one thread computes, unless the matrices have many columns."""
    if columns >= _FEWEST_SHARED_COLUMNS:
        yield
        return
    with _LIMITING, _controller().limit(limits=1, user_api="blas"):
        yield
