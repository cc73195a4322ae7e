"""Users' data as batches, and samples of it."""
