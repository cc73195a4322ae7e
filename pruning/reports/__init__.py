"""Tables and plots, made from plain data."""

from unitprune.utils import lazy

__getattr__ = lazy.attributes(__name__)
