"""Pruning methods: statistics, scores, selection, repair and masks."""

from unitprune.methods.scoring import scorers

__all__ = ["scorers"]
