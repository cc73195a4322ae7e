"""The gin-configured experiments behind the commands. Each loads on first use."""

from unitprune.utils import lazy

__getattr__ = lazy.attributes(__name__)
