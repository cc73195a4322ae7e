"""Pruning methods: statistics, scores, selection, repair and masks."""
