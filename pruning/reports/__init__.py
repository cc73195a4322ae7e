"""Tables and plots, made from plain data."""

import functools

from unitprune import _submodule

__getattr__ = functools.partial(_submodule, __name__)
