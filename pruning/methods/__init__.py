"""What needs data: statistics, scores, repairs, allocations and evaluation."""

# Importing these registers the built-in methods.
from unitprune.methods.allocation import strategies
from unitprune.methods.repair import local_refit, mean
from unitprune.methods.scoring import scorers

__all__ = ["local_refit", "mean", "scorers", "strategies"]
