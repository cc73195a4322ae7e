"""`prune()`: a smaller model in one call, with no labels and no training."""
