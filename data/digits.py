"""The 8x8 handwritten digits that scikit-learn bundles (UCI; Alpaydin and Kaynak)."""

import numpy as np

from unitprune.data import split as splits

_TEST_SIZE = 360


def open_digits(data_dir: str | None, size: int) -> splits.Splits:
    """The digits, split at random once and for all. It needs neither argument."""
    import sklearn.datasets  # Slow to import, and only this dataset needs it.

    digits = sklearn.datasets.load_digits()
    order = np.random.RandomState(0).permutation(len(digits.target))
    images = (digits.images[..., None] * (255 / 16)).astype(np.float32)

    def split(chosen: np.ndarray) -> splits.Split:
        def load(start: int, number: int) -> tuple[np.ndarray, np.ndarray]:
            rows = chosen[start : start + number]
            return images[rows], digits.target[rows].astype(np.int64)

        return splits.in_memory(len(chosen), load)

    names = tuple(map(str, digits.target_names))
    train, test = split(order[_TEST_SIZE:]), split(order[:_TEST_SIZE])
    return splits.Splits(train, test, names, images.shape[1:])
