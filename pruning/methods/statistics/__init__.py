"""Streamed means, covariances and gradient terms."""
