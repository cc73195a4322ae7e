"""The grid of `compare`: its cells, how one is run, and where."""
