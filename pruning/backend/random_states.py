"""Keeps a library call from changing the program's global random states."""

import contextlib
import random
import sys
from collections.abc import Iterator

import numpy as np

from unitprune.backend import keras_internals


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Puts back the states of Python, NumPy, Keras and the backend afterwards.

    Merely making a layer draws from them.
    """
    with keras_internals.set_seeds_aside() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
            undo.enter_context(torch.random.fork_rng(range(gpus)))
        yield
