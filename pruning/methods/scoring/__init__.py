"""Scorers, which order the units of a group."""
