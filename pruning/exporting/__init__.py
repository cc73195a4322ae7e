"""Exports a model as LiteRT, ONNX or a SavedModel, and checks the result."""

from unitprune.exporting.call import Export, export, memory_needs
from unitprune.exporting.formats import FORMATS, choose_format

__all__ = ["FORMATS", "Export", "choose_format", "export", "memory_needs"]
