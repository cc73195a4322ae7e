"""A linear layer as one matrix product: rows of inputs times a matrix of weights."""

import math
from collections.abc import Sequence

import numpy as np

from unitprune.backend.tensors import Tensor, as_array
from unitprune.graph.execution.cursor import Cursor
from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups.linear import Picks
from unitprune.graph.groups.structure import Structure

# A covariance of this many columns takes 200 MB, and seconds to invert.
MOST_COLUMNS = 5000


class DesignMatrix:
    """The rows of one call of a linear layer. A row is one position of one example.

    Attributes:
        linear: The layer's product.
        ids: The unit that each column belongs to.
        positions: The number of rows that an example has.
    """

    def __init__(self, structure: Structure, node: Node) -> None:
        self.linear = structure.linear(node)
        shape = self.linear.kernel.shape
        self.ids = np.tile(structure.input_ids(node), math.prod(shape[:-2]))
        self.positions = math.prod(self.linear.places) // structure.network.batch_size
        self._tensor = node.inputs[0]
        self._steps = structure.network.rows(self._tensor)

    def matrix(self, kernel: np.ndarray | None = None) -> np.ndarray:
        """The layer's kernel, or another like it, as [columns, outputs]."""
        if kernel is None:
            kernel = self.linear.kernel.numpy()
        return kernel.reshape(-1, kernel.shape[-1])

    def pick(
        self, cursor: Cursor, each: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, Picks]:
        """At most `each` rows of every example, and their places, but no padding."""
        (x,) = cursor.get([self._tensor])
        values, each = as_array(x), math.ceil(each / self._steps)
        grid, valid = self.linear.grid(values), cursor.unpadded(self._tensor, x)
        # A convolution drops the mask, so there the padding counts.
        valid = valid if self.linear.kind == "dense" else None
        picks = pick_places(len(values), grid, each, rng, valid)
        return self.linear.rows(values, picks), picks

    def at(self, y: Tensor, picks: Picks) -> np.ndarray:
        """A tensor like the layer's output at those places, [rows, outputs]."""
        return np.moveaxis(as_array(y), self.linear.axis, -1)[picks]


def pick_places(
    size: int,
    grid: Sequence[int],
    each: int,
    rng: np.random.Generator,
    valid: np.ndarray | None = None,
) -> Picks:
    """Indices of at most `each` distinct positions in each of `size` examples.

    With `valid` [size, *some of the grid], only positions where that is True.
    """
    count = math.prod(grid)
    each = min(each, count)
    examples = np.repeat(np.arange(size), each)
    if valid is None:
        # One random order, which each example enters at a random point.
        steps = rng.integers(count, size=(size, 1)) + np.arange(each)
        places = np.sort(rng.permutation(count)[steps % count], axis=1).ravel()
    else:
        allowed = valid.reshape(size, -1).repeat(size * count // valid.size, axis=1)
        places = np.argsort(rng.random((size, count)) - allowed)[:, :each].ravel()
        examples, places = (x[allowed[examples, places]] for x in (examples, places))
    return examples, *(np.unravel_index(places, grid) if grid else ())


class FoldedMatrix:
    """A design matrix with at most `MOST_COLUMNS` columns, if one can be had.

    A wider one, such as that of a dense layer after a flatten, is folded: each
    place where the units appear counts as a row of its own. Removed units are then
    predicted from the others at the same place, which is far cheaper.

    Attributes:
        design_matrix: The one that is folded.
        places: How many places are folded, or 1.
        ids: The unit that each column belongs to.
    """

    def __init__(self, design_matrix: DesignMatrix) -> None:
        self.design_matrix, self.places, self.ids = design_matrix, 1, design_matrix.ids
        self._columns: np.ndarray | None = None
        units, counts = np.unique(design_matrix.ids, return_counts=True)
        if (
            design_matrix.linear.fit != "mean"
            and len(design_matrix.ids) > MOST_COLUMNS
            and counts.min() == counts.max()
        ):
            self.places, self.ids = int(counts[0]), units
            self._columns = np.argsort(design_matrix.ids, kind="stable").reshape(
                len(units), -1
            )

    def rows(self, rows: np.ndarray) -> np.ndarray:
        """The design matrix's rows, folded."""
        if self._columns is None:
            return rows
        return rows[:, self._columns.T].reshape(-1, len(self.ids))

    def fold(self, matrix: np.ndarray) -> np.ndarray:
        """The layer's weights as [columns, places * outputs]."""
        if self._columns is None:
            return matrix
        return matrix[self._columns].reshape(len(self.ids), -1)

    def unfold(self, values: np.ndarray) -> np.ndarray:
        """From a value for each folded column to one for each unfolded one."""
        if self._columns is None:
            return values
        return values.repeat(self.places)[np.argsort(self._columns.ravel())]

    def kernel(self, folded: np.ndarray) -> np.ndarray:
        """From a folded matrix back to the layer's kernel."""
        shape = self.design_matrix.linear.kernel.shape
        if self._columns is not None:
            folded = folded.reshape(-1, shape[-1])[np.argsort(self._columns.ravel())]
        return folded.reshape(shape)
