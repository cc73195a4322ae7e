"""Architectures, named models, and reading models from run folders."""

import functools

from unitprune import _submodule

__getattr__ = functools.partial(_submodule, __name__)
