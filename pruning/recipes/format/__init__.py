"""Reads a recipe's text. It runs no code from it."""
