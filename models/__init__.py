"""Architectures, named models, and reading models from run folders."""
