"""Which units go together, what is locked and why, and what it all costs."""
