"""Counts multiply-accumulates in each backend's own operations."""
