"""What a model is for: its outputs, their losses and their labels."""
