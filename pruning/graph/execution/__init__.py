"""A model as a flat network of operations, and the executor that runs it."""
