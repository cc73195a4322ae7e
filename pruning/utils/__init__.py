"""Plumbing that knows nothing of Keras: arguments, files, progress and workers."""
