"""Repairs, which make up for what an edit removes."""
