"""The modifier that logs how sparse and how quantised a model is."""

import collections
import pathlib
from typing import Any

import keras
import numpy as np

from unitprune.backend import sublayers
from unitprune.recipes.modifiers.base import Epoch, Modifier
from unitprune.recipes.runtime.action import Action, Context

_DEFAULT_FOLDER = "sparse_logs"
# A parameter counts as pruned if its share of zeros lies between these.
_LEAST_PRUNED, _MOST_PRUNED = 0.05, 1 - 1e-9
# The bits of the weights and of the input activations. None: those stay float.
_BITS = {"int8": (8, 8), "int4": (4, 8), "float8": (8, 8), "ternary": (2, None)}


class SparsificationLoggingModifier(Modifier):
    """Logs counts of operations, zeros and quantised layers, by epoch."""

    start_epoch: Epoch
    update_frequency: Epoch = 1.0

    def bind(self, context: Context) -> Action:
        context.log.folder = context.log.folder or pathlib.Path(_DEFAULT_FOLDER)
        times = self.start, self.end_epoch, self.update_frequency
        # TensorBoard's steps are integers.
        by_epoch = self.update_frequency > 0 and all(x % 1 == 0 for x in times)

        def update(step: int) -> None:
            epoch = context.epoch(step)
            context.log.write(epoch, report(context), int(epoch) if by_epoch else step)
            context.log.flush()

        return Action(
            self._timing(context, self.update_frequency), update, persistent=True
        )


def report(context: Context) -> dict[str, Any]:
    """Every tag with its value now, in order."""
    operations = [
        layer
        for _, layer in sublayers.walk(context.model)
        if not sublayers.sublayers(layer)
        and not isinstance(layer, keras.layers.Identity | keras.layers.InputLayer)
    ]
    weights = {
        p.name: keras.ops.convert_to_numpy(p.variable) for p in context.parameters
    }
    zeros = {name: int(np.sum(x == 0)) for name, x in weights.items()}
    shares = {name: zeros[name] / max(1, x.size) for name, x in weights.items()}
    pruned = sum(_LEAST_PRUNED <= share <= _MOST_PRUNED for share in shares.values())
    quantised = sum(bool(layer.quantization_mode) for layer in operations)
    summaries = {
        "OperationCounts": dict(
            collections.Counter(type(x).__name__ for x in operations)
        ),
        "ParameterCounts": {name: x.size for name, x in weights.items()},
        "QuantizedOperations/count": quantised,
        "QuantizedOperations/percent": quantised / max(1, len(operations)),
        "PrunedParameters/count": pruned,
        "PrunedParameters/percent": pruned / max(1, len(weights)),
    }
    values = {f"SparsificationSummaries/{tag}": x for tag, x in summaries.items()}
    for name in weights:
        values[f"SparsificationPruning/SparseParameters/{name}/count"] = zeros[name]
        values[f"SparsificationPruning/SparseParameters/{name}/percent"] = shares[name]
    seen: collections.Counter[str] = collections.Counter()
    for layer in operations:
        kind = type(layer).__name__
        number = f"_{seen[kind]}" if seen[kind] else ""
        prefix = f"SparsificationQuantization/{kind}{number}"
        seen[kind] += 1
        values[f"{prefix}/enabled"] = bool(layer.quantization_mode)
        values.update({f"{prefix}/{tag}": x for tag, x in _precision(layer).items()})
    return values


def _precision(layer: keras.Layer) -> dict[str, int | None]:
    if not layer.weights:
        return {"precision": None}
    if not layer.quantization_mode:
        bits = 8 * np.dtype(layer.weights[0].dtype).itemsize
        return {"precision.weights/num_bits": bits}
    # The other modes quantise only the weights, and their policy says how far.
    weights, inputs = _BITS.get(
        layer.quantization_mode, (getattr(layer.dtype_policy, "weight_bits", 0), None)
    )
    config = getattr(layer, "quantization_config", None)
    float_inputs = (
        config is not None and getattr(config, "activation_quantizer", True) is None
    )
    if inputs is None or float_inputs or isinstance(layer, keras.layers.Embedding):
        inputs = 8 * np.dtype(layer.compute_dtype).itemsize
    return {
        "precision/weights/num_bits": weights,
        "precision/input_activations/num_bits": inputs,
    }
