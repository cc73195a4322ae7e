"""Text tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import tabulate


def table(headers: Sequence[str], rows: Sequence[Sequence[Any]], left: int = 1) -> str:
    """Lays out rows. The first `left` columns align left, and the others right."""
    return tabulate.tabulate(
        rows,
        headers,
        disable_numparse=True,
        colalign=["left"] * left + ["right"] * (len(headers) - left) if rows else None,
    )


def before_and_after(before: Mapping[str, float], after: Mapping[str, float]) -> str:
    """Two models' figures side by side, with the ratio of each pair."""
    rows = [
        (
            name,
            _number(old),
            _number(after[name]),
            f"{after[name] / old:.2f}" if old else "",
        )
        for name, old in before.items()
    ]
    return table(("", "Before", "After", "Ratio"), rows)


def _number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
