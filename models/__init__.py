"""Architectures, named models, and reading models from run folders."""

from unitprune.utils import lazy

__getattr__ = lazy.attributes(__name__)
