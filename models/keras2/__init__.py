"""Reads the model files of Keras 2 with Keras 3, and runs no code from them."""
