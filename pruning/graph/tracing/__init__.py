"""From any Keras model to its network."""
