"""How far a model decides as the full one does. It needs no labels, and streams."""

import dataclasses
from typing import NamedTuple

import numpy as np
import scipy.special

from unitprune.backend.tensors import as_array
from unitprune.methods.task.outputs import Output, with_last_axis

# A copy is damaged if it keeps less than any of these shares.
_LEAST_DECISIONS = 0.85  # Of all decisions.
_LEAST_OF_A_CLASS = 0.8  # Of the decisions for one class.
_LEAST_EXPLAINED = 0.95  # Of the variance of all quantities.
_LEAST_OF_A_QUANTITY = 0.9  # Of the variance of one quantity.
# Among more quantities than this, as in an embedding, no single one matters.
_FEW_QUANTITIES = 32
# A class's count must be this unlikely by chance, as it may have few examples.
_SIGNIFICANCE = 0.01
# The count of all decisions is tested just once, so weaker evidence will do.
_WEAK_SIGNIFICANCE = 0.25
# A decision that the full model made by a smaller margin of logits was a near tie.
# Changing it lowers the agreement, but is no damage.
_NEAR_TIE = 0.2


class Share(NamedTuple):
    """A share with its count."""

    kept: int
    whole: int

    @property
    def value(self) -> float:
        """From 0 to 1. Of nothing, all is kept."""
        return self.kept / self.whole if self.whole else 1.0

    def __str__(self) -> str:
        return f"{self.kept:,} of {self.whole:,} ({self.value:.1%})"


@dataclasses.dataclass(frozen=True)
class Agreement:
    """One output beside the full model's, on the same examples.

    Attributes:
        output: Its name.
        kind: Its kind.
        decisions: The equal ones. For tags, of those that either model sets.
        worst_class: The class or tag that lost most, if any lost, and what it kept.
        positives: For tags, the full model's that are kept.
        explained: For quantities, the mean share of their variance that is explained.
        worst_quantity: The index of the least explained one, and its share.
        is_damaged: Whether it is too far off to pass for the same model.
    """

    output: str
    kind: str
    decisions: Share | None = None
    worst_class: tuple[int, Share] | None = None
    positives: Share | None = None
    explained: float | None = None
    worst_quantity: tuple[int, float] | None = None
    is_damaged: bool = False

    @property
    def value(self) -> float:
        """The share of the variance that is explained, or else of equal decisions."""
        if self.explained is not None:
            return self.explained
        return self.decisions.value if self.decisions else 1.0

    def __str__(self) -> str:
        clauses = []
        if self.explained is not None:
            clauses.append(
                f"explains {self.explained:.1%} of the full model's variance"
            )
        if self.worst_quantity:
            index, share = self.worst_quantity
            clauses.append(f"the least is {share:.1%}, for value {index}")
        if self.decisions and self.explained is not None:
            clauses.append(
                f"its largest value is in the same place in {self.decisions}"
            )
        elif self.decisions and self.positives:
            clauses.append(f"keeps {self.positives} of the full model's positive tags")
            clauses.append(f"adds {self.decisions.whole - self.positives.whole:,}")
        elif self.decisions:
            clauses.append(f"agrees with the full model on {self.decisions} decisions")
        if self.worst_class:
            index, kept = self.worst_class
            name = "tag" if self.positives else "class"
            clauses.append(f"{name} {index} fares worst, and keeps {kept}")
        return f"output {self.output!r} ({self.kind}) {'; '.join(clauses)}"


class Tally:
    """Adds up one output's agreement, batch by batch."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._positions = 0
        self._squares = np.zeros(())  # Of the errors, for each quantity.
        # A column for each of the full model's classes. The rows count all decisions,
        # the equal ones, and those that are equal or were near ties.
        self._counts = np.zeros((3, 1), int)
        self._added_tags = 0
        self._has_tags = False

    def add(
        self, reference: np.ndarray, values: np.ndarray, counts: np.ndarray
    ) -> None:
        """Takes both models' values, and True for each position that counts."""
        reference, values = (with_last_axis(x)[counts] for x in (reference, values))
        output = self._output
        if output.kind == "discrete":
            same = (reference == values).ravel()
            numbered = reference.dtype.kind in "biu" and reference.min(initial=0) >= 0
            return self._count(reference.ravel() * 1 if numbered else 0, same, same)
        p, q = (as_array(output.scores(x)) for x in (reference, values))
        self._positions += len(p)
        if not output.classifies:
            self._squares = self._squares + np.square(p - q).sum(0, dtype=np.float64)
            if output.kind == "unknown" and p.shape[-1] > 1:
                same = reference.argmax(axis=-1) == values.argmax(axis=-1)
                self._count(0, same, same)
        elif output.is_multiclass:
            old, new, rows = p.argmax(axis=-1), q.argmax(axis=-1), np.arange(len(p))
            self._count(old, old == new, p[rows, old] - p[rows, new] < _NEAR_TIE)
        else:
            self._add_binary(p, q)

    def _add_binary(self, p: np.ndarray, q: np.ndarray) -> None:
        same = (p > 0) == (q > 0)
        close = same | (np.abs(p) < _NEAR_TIE)
        self._has_tags = p.shape[-1] > 1
        if self._has_tags:
            self._added_tags += int(((q > 0) & ~same).sum())
            self._count(np.nonzero(p > 0)[1], same[p > 0], close[p > 0])
        else:
            self._count((p[:, 0] > 0) * 1, same[:, 0], close[:, 0])

    def _count(
        self, classes: np.ndarray | int, same: np.ndarray, close: np.ndarray
    ) -> None:
        classes = np.broadcast_to(classes, same.shape)
        size = max(self._counts.shape[1], classes.max(initial=0) + 1)
        self._counts = np.pad(self._counts, [(0, 0), (0, size - self._counts.shape[1])])
        for row, chosen in zip(
            self._counts, (classes, classes[same], classes[close]), strict=True
        ):
            row += np.bincount(chosen, minlength=size)

    def result(self) -> Agreement:
        """The agreement over all batches."""
        output, (whole, same, close) = self._output, self._counts
        total = int(whole.sum()) + self._added_tags
        decisions = Share(int(same.sum()), total)
        if self._squares.ndim:
            return self._of_quantities(decisions if total else None)
        # Binomial tests: the p-value of keeping so few, at the lowest acceptable rate.
        p_values, p_values_with_ties = (
            scipy.special.bdtr(kept, whole, _LEAST_OF_A_CLASS) for kept in (same, close)
        )
        worst = int(np.argmin(p_values))
        of_worst = Share(int(same[worst]), int(whole[worst]))
        has_worst = of_worst.kept < of_worst.whole and np.count_nonzero(whole) > 1
        overall = scipy.special.bdtr(close.sum(), total, _LEAST_DECISIONS)
        return Agreement(
            output.name,
            output.kind,
            decisions,
            (worst, of_worst) if has_worst else None,
            Share(int(same.sum()), int(whole.sum())) if self._has_tags else None,
            is_damaged=bool(
                overall < _WEAK_SIGNIFICANCE or p_values_with_ties.min() < _SIGNIFICANCE
            ),
        )

    def _of_quantities(self, decisions: Share | None) -> Agreement:
        explained = 1 - self._squares / max(1, self._positions)
        worst = int(np.argmin(explained))
        is_good = explained.mean() >= _LEAST_EXPLAINED and (
            explained[worst] >= _LEAST_OF_A_QUANTITY or len(explained) > _FEW_QUANTITIES
        )
        return Agreement(
            self._output.name,
            self._output.kind,
            decisions,
            explained=float(explained.mean()),
            worst_quantity=(worst, float(explained[worst]))
            if len(explained) > 1
            else None,
            is_damaged=not is_good,
        )
