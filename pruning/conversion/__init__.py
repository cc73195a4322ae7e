"""Turns a Keras model into the bytes of another format, in float or in int8."""
