"""Pruning methods: statistics, scores, selection, repair and masks."""

from unitprune.methods import scorers  # Importing the file registers them.

__all__ = ["scorers"]
