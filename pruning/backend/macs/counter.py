"""Counts the multiply-accumulates of any function, in the backend's own operations.

The three counters agree on these conventions:

- Matrix products and convolutions count, and nothing else does.
- A convolution takes its whole kernel at each output position, padding included.
  A transposed one does so at each input position.
- Loops and branches count as they run on the given inputs.
- What the result does not need is left out, such as the extra step with which Keras
  finds the shape of a recurrent layer's output.
"""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import keras


def count(function: Callable[[list[Any]], Any], inputs: Sequence[Any]) -> int:
    """The multiply-accumulates of `function(inputs)`, for a list of tensors.

    Raises:
        ValueError: The function calls code that the backend cannot look into.
    """
    counter = importlib.import_module(
        f".{keras.backend.backend()}_counter", __package__
    )
    return counter.count(function, list(inputs))
