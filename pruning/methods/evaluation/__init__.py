"""What a model's task is, and how well a model does it."""
