"""A layer or a model, written for use without torch."""

from rondel.export.layer_file import load_layer, save
from rondel.export.onnx_file import to_onnx

__all__ = ["load_layer", "save", "to_onnx"]
