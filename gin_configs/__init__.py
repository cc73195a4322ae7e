"""The shipped gin files, found by their bare names."""
