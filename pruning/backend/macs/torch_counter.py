"""Multiply-accumulates of the operations that PyTorch runs."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import torch
from torch.utils import _python_dispatch, flop_counter

Shape = Sequence[int]


def count(function: Callable[[list[Any]], Any], inputs: list[Any]) -> int:
    """See `macs.count`."""
    counter = flop_counter.FlopCounterMode(display=False, custom_mapping=_FORMULAS)
    # Without gradients, `torch.nn`'s transformer layers take a path that hides theirs.
    with torch.enable_grad(), counter, _Recorder(counter) as recorder:
        needed = _memory(function(inputs))
    flops = 0
    for step in reversed(recorder.steps):
        # A step that writes no tensor hands a number to Python.
        if needed & step.written or not step.written:
            flops += step.flops
            needed = (needed - step.written) | step.read
    # Results that do not lead back to the inputs went through other code, like NumPy.
    return (flops if needed & _memory(inputs) else counter.get_total_flops()) // 2


class _Step(NamedTuple):
    """An operation: the memory that it reads and writes, and its FLOPs."""

    read: set[int]
    written: set[int]
    flops: int


class _Recorder(_python_dispatch.TorchDispatchMode):
    """Notes each operation, so that those which no result needs can be left out."""

    def __init__(self, counter: flop_counter.FlopCounterMode) -> None:
        super().__init__()
        self._counter = counter
        self.steps: list[_Step] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        before = self._counter.get_total_flops()
        result = func(*args, **(kwargs or {}))
        flops = self._counter.get_total_flops() - before
        reads_shape = func.overloadpacket.__name__.endswith("_like")
        read = set() if reads_shape else _memory((args, kwargs))
        self.steps.append(_Step(read, _memory(result), flops))
        return result


def _memory(nested: Any) -> set[int]:
    """Where some tensors lie. A view has the place of its base."""
    tensors = (x for x in keras.tree.flatten(nested) if isinstance(x, torch.Tensor))
    return {x.untyped_storage().data_ptr() for x in tensors}


def _vector_product(first: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(first)


def _attention(query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _recurrent(x: Shape, kernel: Shape, recurrent: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(x[:-1]) * (math.prod(kernel) + math.prod(recurrent))


def _cudnn_recurrent(x: Shape, weights: Sequence[Shape], *_: Any, **__: Any) -> int:
    return 2 * math.prod(x[:-1]) * sum(math.prod(w) for w in weights if len(w) > 1)


# The FLOPs, from the shapes of the arguments, that PyTorch's own counter leaves out.
_FORMULAS = {
    torch.ops.aten.dot: _vector_product,
    torch.ops.aten.mv: _vector_product,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    torch.ops.aten.mkldnn_rnn_layer: _recurrent,
    torch.ops.aten._cudnn_rnn: _cudnn_recurrent,
}
