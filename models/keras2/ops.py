"""The TensorFlow operations in a Keras 2 graph, such as `a + b`, as `keras.ops`."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

LAYERS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")
# Operations that have the same name and arguments in `keras.ops`.
_MATHS = ("abs", "exp", "log", "negative", "rsqrt", "sqrt", "square")
_ACTIVATIONS = ("relu", "relu6", "sigmoid", "silu", "softplus", "tanh")


def _binary(op: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def call(x: Any, y: Any) -> Any:
        # A list of numbers is a constant, which TensorFlow gave the other's type.
        dtype = (x if isinstance(x, keras.KerasTensor) else y).dtype
        return op(*(np.array(a, dtype) if isinstance(a, list) else a for a in (x, y)))

    return call


def _reduction(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axis=None, keepdims=False: op(x, axis=axis, keepdims=keepdims)


def _get_item(x: Any, slice_spec: Any, var: None = None) -> Any:
    def index(part: Any) -> Any:
        if isinstance(part, dict):
            return slice(part["start"], part["stop"], part["step"])
        return part

    several = isinstance(slice_spec, list | tuple)
    return x[tuple(map(index, slice_spec)) if several else index(slice_spec)]


def _bias_add(x: Any, bias: Any, data_format: str | None = None) -> Any:
    if data_format not in (None, "NHWC"):
        raise ValueError(f"tf.nn.bias_add with the layout {data_format} is not read.")
    return _binary(ops.add)(x, bias)


# By the last part of TensorFlow's name, in lower case. Arguments have its names.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("add", "addv2"), _binary(ops.add)),
    **dict.fromkeys(("subtract", "sub"), _binary(ops.subtract)),
    **dict.fromkeys(("multiply", "mul"), _binary(ops.multiply)),
    **dict.fromkeys(("truediv", "divide", "realdiv"), _binary(ops.divide)),
    "maximum": _binary(ops.maximum),
    "minimum": _binary(ops.minimum),
    "pow": _binary(ops.power),
    **{name: getattr(ops, name) for name in (*_MATHS, *_ACTIVATIONS)},
    **{
        f"reduce_{name}": _reduction(getattr(ops, name))
        for name in ("max", "mean", "min", "sum")
    },
    "bias_add": _bias_add,
    "cast": lambda x, dtype: ops.cast(x, dtype),
    "clip_by_value": lambda x, clip_value_min, clip_value_max: ops.clip(
        x, clip_value_min, clip_value_max
    ),
    "concat": lambda values, axis: ops.concatenate(values, axis),
    "expand_dims": lambda x, axis: ops.expand_dims(x, axis),
    "gelu": lambda x, approximate=False: ops.gelu(x, approximate),
    "getitem": _get_item,
    "reshape": lambda x, shape: ops.reshape(x, tuple(shape)),
    "softmax": lambda x, axis=None: ops.softmax(x, -1 if axis is None else axis),
    "squeeze": lambda x, axis=None: ops.squeeze(x, axis),
    "stack": lambda values, axis=0: ops.stack(values, axis),
    # Keras has no complex weights, so there is nothing to conjugate.
    "transpose": lambda x, perm=None, conjugate=False: ops.transpose(x, perm),
}


def operation(config: dict[str, Any]) -> Callable[..., Any]:
    """What to call in place of one of `LAYERS`."""
    name = config.get("function") or config["node_def"]["op"]
    function = _OPERATIONS.get(name.rpartition(".")[2].lower())
    if function is None:
        raise ValueError(
            f"Layer {config['name']!r} is TensorFlow's operation {name}, which "
            "unitprune cannot translate."
        )

    def call(x: Any, **arguments: Any) -> Any:
        arguments.pop("name", None)
        return function(x, **arguments)

    def call_node(x: Any) -> Any:
        """TensorFlow up to 2.3 stored constant operands by their position."""
        operands = keras.tree.flatten(x)
        for position, value in sorted(config["constants"].items()):
            operands.insert(int(position), value)
        return function(*operands)

    if "function" in config:
        return call
    if unread := set(config["node_def"].get("attr", {})) - {"T", "_cloned"}:
        raise ValueError(
            f"Layer {config['name']!r} is TensorFlow's operation {name}, whose "
            f"settings {sorted(unread)} unitprune cannot translate."
        )
    return call_node
