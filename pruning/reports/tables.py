"""Text tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import tabulate

RATIO_HEADERS = ("Before", "After", "Ratio")


def table(headers: Sequence[str], rows: Sequence[Sequence[Any]], left: int = 1) -> str:
    """Lays out rows. The first `left` columns align left, and the others right."""
    return tabulate.tabulate(
        rows,
        headers,
        disable_numparse=True,
        colalign=["left"] * left + ["right"] * (len(headers) - left) if rows else None,
    )


def ratio_rows(pairs: Mapping[str, tuple[float, float]]) -> list[list[str]]:
    """For each name, a row with its figure before and after, and their ratio."""
    return [
        [name, _number(old), _number(new), f"{new / old:.2f}" if old else ""]
        for name, (old, new) in pairs.items()
    ]


def _number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
