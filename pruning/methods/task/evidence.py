"""Tells what kind an output is, from evidence and never by a guess.

The evidence is, in this order: the user's word, the compiled loss and metrics, the
labels, and the graph. Without any, a linear output is of the kind "unknown".
"""

import enum
import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import scipy.special

from unitprune.graph.groups.structure import Structure
from unitprune.methods.task.by_output import Compiled
from unitprune.methods.task.outputs import Output, with_last_axis


class Family(enum.Enum):
    """What an output is for, whether it holds logits or probabilities."""

    MULTICLASS = enum.auto()
    BINARY = enum.auto()
    REGRESSION = enum.auto()


# Parts of the names of Keras's losses and metrics. The first that matches counts.
_NAME_PARTS = {
    Family.MULTICLASS: ("categorical", "kld", "ctc"),
    Family.BINARY: ("binary", "bce", "hinge", "auc", "precision", "recall"),
    Family.REGRESSION: ("error", "huber", "logcosh", "cosine", "poisson", "r2score"),
}
# A quantity that varies less than this share of its size is a rounded constant.
_ROUNDING = 1e-6


def stock_name(function: Any) -> str | None:
    """The name of the Keras class or function that a loss or metric is, or extends."""
    function = getattr(function, "fn", function)
    owners = [function] if inspect.isfunction(function) else type(function).__mro__
    for owner in owners:
        if owner in (keras.Loss, keras.Metric, keras.metrics.Mean):
            break
        if owner.__module__.startswith("keras.") and "Wrapper" not in owner.__name__:
            return owner.__name__.lower().replace("_", "")
    return None


def family_of(function: Any) -> Family | None:
    """What a loss or metric is made for. A user's own tells nothing."""
    name = stock_name(function) or ""
    matching = (f for f, parts in _NAME_PARTS.items() if any(p in name for p in parts))
    return next(matching, None)


def loss_setting(loss: Any, name: str) -> Any:
    """An argument that one of Keras's loss classes was made with, or None."""
    is_stock = isinstance(loss, keras.Loss) and type(loss).__module__.startswith(
        "keras."
    )
    return loss.get_config().get(name) if is_stock else None


def is_accuracy(metric: Any) -> bool:
    """Whether this is the name for which Keras picks an accuracy by the shapes."""
    return isinstance(metric, str) and metric.lower() in ("accuracy", "acc")


def final_activation(structure: Structure, tensor: int) -> str | None:
    """The activation that makes a tensor: "linear" for a bare product, or None."""
    last = structure.network.makers.get(structure.before_routing(tensor))
    facts = structure.facts[last] if last else None
    if facts is None or facts.activation == "unknown":
        return None
    return facts.activation or ("linear" if facts.linear else None)


def scores_behind(structure: Structure, tensor: int) -> int | None:
    """For a discrete tensor, the float one that it is decided from. Else itself."""
    network, found = structure.network, None
    while True:
        is_float = "float" in network.specs[tensor].dtype
        if not is_float or found is None:
            found = tensor if is_float else None
        maker = network.makers.get(tensor)
        if maker is None or len(maker.inputs) != 1 or structure.facts[maker].linear:
            return found
        if getattr(maker.op, "weights", None):
            return found
        tensor = maker.inputs[0]


class Evidence:
    """What is known about one float output.

    Args:
        activation: As from `final_activation`.
        shape: The output's shape.
        compiled: Its compiled loss and metrics.
        labels: Of some examples, or None.
        run: Gives its values for those examples. It is called only if needed.
    """

    def __init__(
        self,
        activation: str | None,
        shape: tuple[int | None, ...],
        compiled: Compiled,
        labels: np.ndarray | None,
        run: Callable[[], np.ndarray],
    ) -> None:
        self._activation, self._compiled, self._run = activation, compiled, run
        self._shape = shape if len(shape) > 1 else (*shape, 1)
        is_numeric = labels is not None and labels.dtype.kind in "biuf"
        self._labels = labels if is_numeric else None

    @functools.cached_property
    def _values(self) -> np.ndarray:
        values = with_last_axis(self._run())
        if not np.isfinite(values).all():
            raise ValueError(
                "The model's outputs on this data are not finite. Check its weights, "
                "and the data's scaling."
            )
        return values

    def output(self, name: str, tensor: int, kind: str | None = None) -> Output:
        """The output's description. A `kind` is the user's word."""
        kind = kind or self._kind()
        picks_one = kind == "sigmoid" and self._family is Family.MULTICLASS
        found = Output(name, kind, tensor=tensor, picks_one=picks_one)
        if found.classifies:
            return found
        return Output(name, found.kind, _spread(self._values), tensor)

    @functools.cached_property
    def _family(self) -> Family | None:
        return self._compiled_family() or self._labels_family()

    def _kind(self) -> str:
        family = self._family
        if self._is_softmax():
            soft_labels = family is Family.REGRESSION and not self._compiled_family()
            return "regression" if soft_labels else "softmax"
        if family is Family.MULTICLASS and self._shape[-1] != 1:
            if loss_setting(self._loss, "axis") not in (None, -1):
                return "unknown"
            return "sigmoid" if self._holds_probabilities() else "logits"
        if family is Family.BINARY:
            return "sigmoid" if self._holds_probabilities() else "binary_logits"
        if family is Family.REGRESSION:
            return "regression"
        by_graph = {"sigmoid": "sigmoid", "log_softmax": "logits"}
        if self._activation in by_graph:
            return by_graph[self._activation]
        return "regression" if self._has_unit_length() else "unknown"

    @property
    def _loss(self) -> Any:
        return self._compiled.loss

    def _compiled_family(self) -> Family | None:
        compiled = self._compiled
        metrics = [*compiled.metrics, *compiled.weighted_metrics]
        named = [keras.metrics.get(each) for each in metrics if not is_accuracy(each)]
        by_loss, *by_metrics = map(family_of, (compiled.loss, *named))
        if by_loss is Family.REGRESSION and self._activation == "sigmoid":
            # Some train a classifier by squared error. Its metric then shows that.
            decides = len(named) < len(metrics) or Family.BINARY in by_metrics
            if decides and self._labels_family() in (Family.BINARY, None):
                return Family.BINARY
        return next(filter(None, (by_loss, *by_metrics)), None)

    def _labels_family(self) -> Family | None:
        if self._labels is None:
            return None
        y = self._labels[np.isfinite(self._labels)]
        width = self._shape[-1]
        is_dense = self._labels.ndim == len(self._shape) and self._labels.shape[-1] > 1
        if width != 1 and not is_dense:
            return self._class_numbers_family(self._labels)
        if width != 1 and self._labels.shape[-1] != width:
            return None
        if width != 1 and self._activation != "sigmoid" and _sums_to_one(self._labels):
            return Family.MULTICLASS
        if not np.isin(y, (0, 1)).all():
            return Family.REGRESSION
        return Family.REGRESSION if self._regresses_to_labels() else Family.BINARY

    def _class_numbers_family(self, y: np.ndarray) -> Family | None:
        if (y[np.isfinite(y)] % 1).any():
            return Family.REGRESSION
        if self._has_unit_length():
            return None  # The labels are for a metric-learning loss.
        if self._loss is None or self._activation == "sigmoid":
            return Family.MULTICLASS
        # A user's own loss may read integers in any way, as a quantile loss does.
        chosen = self._values.argmax(axis=-1)
        if chosen.size != y.size:
            return None
        is_right = chosen == y.reshape(chosen.shape)
        return Family.MULTICLASS if is_right.mean() > 0.5 else None

    def _regresses_to_labels(self) -> bool:
        """Whether labels of 0 and 1 are met by the values, not by their sigmoid."""
        if self._holds_probabilities() or self._labels is None:
            return False
        if self._labels.size != self._values.size:
            return False
        y = self._labels.reshape(self._values.shape)
        direct, squashed = (
            np.nanmean(np.square(x - y))
            for x in (self._values, scipy.special.expit(self._values))
        )
        return bool(direct < squashed / 2)

    def _is_softmax(self) -> bool:
        if self._activation == "softmax" and len(self._shape) == 2:
            return self._shape[-1] != 1
        if self._activation not in ("softmax", None) or self._shape[-1] == 1:
            return False
        return _sums_to_one(self._values)

    def _holds_probabilities(self) -> bool:
        if self._activation in ("sigmoid", "linear", "log_softmax"):
            return self._activation == "sigmoid"
        return bool(self._values.min() >= 0 and self._values.max() <= 1)

    def _has_unit_length(self) -> bool:
        if self._activation is not None:
            return False
        return np.allclose(np.linalg.norm(self._values, axis=-1), 1, atol=1e-2)


def _sums_to_one(x: np.ndarray) -> bool:
    """Whether the last axis holds probabilities. A padded step may be all zeros."""
    sums = x.sum(axis=-1)
    return bool(
        x.min() >= 0 and sums.any() and np.allclose(sums[sums != 0], 1, 0, 2e-2)
    )


def _spread(values: np.ndarray) -> np.ndarray:
    """Each quantity's standard deviation. A constant one gets the largest of them."""
    rows = values.reshape(-1, values.shape[-1])
    spread = rows.std(axis=0)
    is_constant = spread <= _ROUNDING * np.abs(rows).max(axis=0)
    largest = spread[~is_constant].max(initial=0) or np.abs(rows).max() or 1
    return np.where(is_constant, largest, spread).astype(np.float32)
