"""The gin-configured experiments behind the commands."""

import functools

from unitprune import _submodule

__getattr__ = functools.partial(_submodule, __name__)
