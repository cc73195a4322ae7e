"""What runs modifiers and sparsity algorithms while a model trains."""
