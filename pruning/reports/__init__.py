"""Tables and plots, made from plain data."""
