"""Tests the published claims on sweeps that have all six scorers.

python -m benchmarks.findings DIR...
"""

import collections
import sys

import numpy as np

from unitprune.reports import sweep_table, tables


def main() -> None:
    # The rise in test loss at each point that prunes something.
    rises: dict[tuple[str, str], list[float]] = collections.defaultdict(list)
    accuracies: dict[tuple[str, str], list[float]] = collections.defaultdict(list)
    for points in sweep_table.read(sys.argv[1:]):
        unpruned = next(point.test_loss for point in points if not point.count)
        for point in sorted(points, key=lambda p: (p.layer, p.count)):
            if point.count:
                rises[point.method, point.repair].append(point.test_loss - unpruned)
                accuracies[point.method, point.repair].append(100 * point.test_acc)

    def wins(pairs: list[tuple[tuple[str, str], tuple[str, str]]]) -> str:
        won = np.concatenate([np.less(rises[a], rises[b]) for a, b in pairs])
        return f"{won.mean():.0%} of {len(won)}"

    methods = sorted({m for m, _ in rises}, key=lambda m: np.mean(rises[m, "mean"]))
    repairs = ("none", "mean")
    rows = [
        [
            method,
            *(f"{np.mean(rises[method, repair]):.3f}" for repair in repairs),
            *(f"{np.mean(accuracies[method, repair]):.1f}" for repair in repairs),
            wins([((method, "mean"), (method, "none"))]),
        ]
        for method in methods
    ]
    headers = [
        "Scorer",
        "Rise, none",
        "Rise, mean",
        "Acc., none",
        "Acc., mean",
        "Mean wins",
    ]
    print(tables.table(headers, rows))
    print("Mean beats none:", wins([((m, "mean"), (m, "none")) for m in methods]))
    signed = [((f"abs_{m}", r), (m, r)) for m in ("rs", "mrs") for r in repairs]
    print("Absolute beats signed:", wins(signed))


if __name__ == "__main__":
    main()
