"""`train`, `load`, and the `Model` that they return."""

from rondel.api.model import Model, load
from rondel.api.pickling import _from_files
from rondel.api.training import train

__all__ = ["Model", "_from_files", "load", "train"]
